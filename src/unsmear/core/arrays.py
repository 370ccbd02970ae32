"""The array type used in annotations."""

from typing import Any

from numpy.typing import NDArray

# Most functions accept both real and complex signals, so dtypes are documented, not annotated.
type Array = NDArray[Any]
