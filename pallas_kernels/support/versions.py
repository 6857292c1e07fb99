"""The versions of jax and llvmlite whose private parts this package is known to work with."""

import contextlib
import re
import warnings
from collections.abc import Iterator

# From the first, up to but without the second. pyproject.toml states the same.
TESTED = {"jax": ((0, 10, 2), (0, 13)), "llvmlite": ((0, 50), (0, 51))}


@contextlib.contextmanager
def relying_on(library: str, version: str) -> Iterator[None]:
    """Guards private imports. An untested version gets a warning if they work, and an error if not."""
    first, end = TESTED[library]
    wanted = f"{library}>={'.'.join(map(str, first))},<{'.'.join(map(str, end))}"
    advice = f"pip install '{wanted}', or look for a newer cubek-jax"
    number = tuple(map(int, re.findall(r"\d+", version)))
    if number < first:
        raise ImportError(f"cubek-jax does not work with {library} {version}; {advice}")
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(f"cubek-jax does not work with {library} {version} ({error}); {advice}") from error
    if number >= end:
        warnings.warn(f"cubek-jax is untested with {library} {version}; if it fails, {advice}", stacklevel=3)
