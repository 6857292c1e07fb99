"""The file of blueprints that `autotune` measured. docs/blueprints.md states its format.

It is the user's data. A file that cannot be understood is reported and left exactly as it is.
"""

import dataclasses
import functools
import json
import os
import pathlib
import warnings
from typing import Any

from pallas_kernels.errors import SetupError
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.problems import Product, Quantized, dtypes, precision
from pallas_kernels.problems.product import SLOTS
from pallas_kernels.support import files

FORMAT = 1
Json = dict[str, Any]

# Winners that could not be written still serve this process.
_unsaved: dict[tuple[pathlib.Path, str, str], Blueprint] = {}


def path() -> pathlib.Path:
    default = files.user_directory("XDG_DATA_HOME", "~/.local/share") / "tuning.json"
    return pathlib.Path(os.environ.get("CUBEK_TUNING_FILE") or default)


def device_key(device: Cpu) -> str:
    return f"{device.model} {device.name} {device.cores + device.withheld} cores"


def problem_key(problem: Product) -> str:
    """The problem's key, without default options. It is in users' files, so its spelling never changes."""
    form = problem.form
    words = [f"{problem.slot} from", *(f"{slot}={problem.array(slot)}" for slot in SLOTS)]
    words += [
        f"stride={window.stride},dilation={window.dilation},low={window.low}" for window in form.windows
    ]
    has_f32 = any(factor.dtype == dtypes.FLOAT32 for factor in problem.factors)
    is_split = problem.parts and has_f32 and precision.is_algorithm(problem.precision)
    options = {
        f"groups={form.groups}": form.groups > 1,
        "transpose_x": form.transpose_x,
        "transpose_w": form.transpose_w,
        form.algorithm: form.algorithm != "direct",
        f"bias={problem.bias}": problem.bias,
        f"parts={problem.parts}": is_split,
    }
    words += [word for word, is_set in options.items() if is_set]
    for i, operand in enumerate(problem.operands.values()):
        if isinstance(operand, Quantized):
            stored = operand.quantization
            words.append(f"quantized{i}={stored.kind},block={stored.block_size},axis={stored.axis}")
    return " ".join(words)


def encode(blueprint: Blueprint) -> Json:
    fields = {field.name: (getattr(blueprint, field.name), field) for field in dataclasses.fields(blueprint)}
    chosen = {name: value for name, (value, field) in fields.items() if value != field.default}
    return chosen | {level: dataclasses.astuple(chosen[level]) for level in ("tile", "partition", "stage")}


def _parse(content: bytes) -> Json:
    try:
        document = json.loads(content)
    except json.JSONDecodeError as error:
        if error.doc.strip():
            raise
        return {"format": FORMAT, "devices": {}}
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError("it states no format")
    if document["format"] != FORMAT:
        raise ValueError(f"it has format {document['format']!r}, and this release reads format {FORMAT}")
    devices = document.get("devices")
    if not isinstance(devices, dict) or not all(isinstance(entries, dict) for entries in devices.values()):
        raise ValueError("its devices are not a table of tables")
    return document


@functools.lru_cache(maxsize=4)
def _devices(file: pathlib.Path, version: tuple[int, ...]) -> Json:
    try:
        return _parse(file.read_bytes())["devices"]
    except (OSError, ValueError, RecursionError) as error:
        warnings.warn(f"ignoring the tuning file {file}: {error}", stacklevel=1)
        return {}


def _saved_entries(device: Cpu) -> Json:
    if not os.path.exists(file := path()):
        return {}
    status = file.stat()
    return _devices(file, (status.st_ino, status.st_mtime_ns, status.st_size)).get(device_key(device), {})


def everything(device: Cpu) -> object:
    """All that `lookup` may answer from, for a cache key."""
    return _saved_entries(device), _unsaved


def lookup(problem: Product, device: Cpu) -> Blueprint | None:
    if unsaved := _unsaved.get((path(), device_key(device), problem_key(problem))):
        return unsaved
    entry = _saved_entries(device).get(problem_key(problem))
    try:
        blueprint = entry and Blueprint(**entry["blueprint"])
        hash(blueprint)
        if blueprint:
            blueprint.check_fields()
    except (TypeError, LookupError, SetupError) as error:
        report_stale(problem, error)
        return None
    return blueprint or None


def report_stale(problem: Product, error: Exception) -> None:
    message = (
        f"ignoring the entry '{problem_key(problem)}' of the tuning file {path()}: {error}; tune it again"
    )
    warnings.warn(message, stacklevel=1)


def remember(problem: Product, device: Cpu, blueprint: Blueprint, seconds: float) -> None:
    """Merges one winner into the file, under a lock, so that processes that tune at once lose nothing."""
    file, keys = path(), (device_key(device), problem_key(problem))
    try:
        real = pathlib.Path(os.path.realpath(file))
        with files.editing(real):
            document = _parse(real.read_bytes() if real.exists() else b"")
            entry = {"blueprint": encode(blueprint), "microseconds": round(1e6 * seconds, 1)}
            document["devices"].setdefault(keys[0], {})[keys[1]] = entry
            text = json.dumps(document, indent=1, ensure_ascii=False)
            # UTF-8 cannot hold half a surrogate pair, and Python's escape for one is JSON's too.
            with files.rewriting(real) as draft:
                draft.write_bytes(text.encode(errors="backslashreplace"))
        _unsaved.pop((file, *keys), None)
    except (OSError, ValueError, RecursionError) as error:
        _unsaved[file, *keys] = blueprint
        warnings.warn(f"not saving to the tuning file {file}, which is left as it is: {error}", stacklevel=1)
