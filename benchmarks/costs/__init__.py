"""The prices in the main loop's cost model: `measure` times blueprints, and `fit` finds the prices."""
