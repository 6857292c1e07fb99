"""The functions that are left to the C library, which is called once for each lane.

They are rare in models, and need either a long range reduction or great care at their edges.
"""

from pallas_kernels.native.ir import Builder, Vec

# JAX's primitive and C's function for doubles have the same name.
FUNCTIONS = frozenset(
    """acos acosh asin asinh atan atan2 atanh cbrt cos cosh exp2 lgamma log2 pow sin sinh
    tan""".split()  # noqa: SIM905
)


def call(builder: Builder, name: str, *operands: Vec) -> Vec:
    """Calls the C function `name` on each lane of vectors of f32 or f64."""
    element, width = operands[0].element, operands[0].width
    function = name if element == "double" else f"{name}f"
    result = Vec("poison", element, width)
    for lane in range(width):
        scalars = [builder.shuffle(x, None, [lane]) if width > 1 else x for x in operands]
        value = builder.pure(builder.call(function, element, *scalars) + " nounwind memory(none)", element)
        result = (
            builder.pure(f"insertelement {result}, {value}, i32 {lane}", element, width)
            if width > 1
            else value
        )
    return result
