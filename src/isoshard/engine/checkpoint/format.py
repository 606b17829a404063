"""Format 1 of a checkpoint, and reading it under any layout. ``docs/checkpoints.md`` describes it."""

import hashlib
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from isoshard.errors import InputError
from isoshard.files import Json
from isoshard.mesh.machine import cores
from isoshard.model.hf.safetensors import CODES
from isoshard.model.hf.stored import DTYPES, Stored, list_tensors
from isoshard.model.hf.whole import Global
from isoshard.parallel.weights import Region, as_slices

FORMAT = 1
MANIFEST = "manifest.json"


class DamagedError(InputError):
    """A checkpoint is not as it was written."""


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08}"


def saved_steps(folder: Path) -> list[int]:
    """List the steps that have a checkpoint in ``folder``, newest first."""
    matches = (re.fullmatch(r"step-([0-9]{8,})", path.name) for path in folder.glob("step-*"))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def piece_key(kind: str, name: str, region: Region) -> str:
    return f"{kind}/{name}/{','.join(str(span.start) for span in region)}"


def describe_file(sha256: str, pieces: list[tuple[str, Region]]) -> Json:
    return {
        "sha256": sha256,
        "pieces": [[name, [[s.start, s.stop] for s in region]] for name, region in pieces],
    }


def describe_tensors(tensors: Mapping[str, Global]) -> Json:
    return {
        name: {"shape": x.shape, "dtype": CODES[x.dtype], "frozen": x.frozen} for name, x in tensors.items()
    }


def manifest_text(contents: Json) -> str:
    contents = json.loads(json.dumps({"format": FORMAT} | contents))
    return json.dumps(contents | {"sha256": _digest(contents)})


class Checkpoint:
    """Opening one checks its manifest, and that the pieces listed there add up to every tensor."""

    def __init__(self, path: Path) -> None:
        self.path, manifest = path, _read_manifest(path / MANIFEST)
        self.step = manifest["step"]
        self.updates = manifest["updates"]
        self.progress = manifest["progress"]
        self.end_tokens: list[int] = manifest.get("end_tokens", [])
        self.kinds = manifest["kinds"]
        self.dtype = DTYPES[manifest["dtype"]]
        self.files = manifest["files"]
        self.tensors = {
            name: Global(tuple(x["shape"]), DTYPES[x["dtype"]], x["frozen"])
            for name, x in manifest["tensors"].items()
        }
        self._pieces: dict[str, list[tuple[str, Region]]] = defaultdict(list)
        self._listings: dict[str, dict[str, Stored]] = {}  # Each file's header is parsed once.
        covered = Counter[str]()
        for file, description in self.files.items():
            if not re.fullmatch(r"rank-[0-9]+\.safetensors", file):
                raise DamagedError(f"its manifest names the file {file!r}")
            for name, spans in description["pieces"]:
                self._pieces[name].append((file, tuple(range(*span) for span in spans)))
                covered[name] += math.prod(stop - start for start, stop in spans)
        for name, (shape, _, frozen) in self.tensors.items():
            if not frozen and covered[name] != math.prod(shape):
                raise DamagedError(
                    f"its pieces hold {covered[name]} of the {math.prod(shape)} values of {name}"
                )

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Check one of ``parts`` shares of the files against their checksums."""
        with ThreadPoolExecutor(cores()) as threads:
            list(threads.map(self._verify_file, list(self.files)[part::parts]))

    def _verify_file(self, file: str) -> None:
        try:
            with (self.path / file).open("rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
        except FileNotFoundError:
            raise DamagedError(f"{file} is missing") from None
        if digest != self.files[file]["sha256"]:
            raise DamagedError(f"{file} does not match its checksum")

    def read(self, kind: str, name: str, region: Region, out: Tensor) -> Tensor:
        """Fill ``out`` with a ``region`` of a weight, or of its optimizer state as ``kind`` says."""
        out.fill_(math.nan)  # No checkpoint holds one, so any that is left marks a gap.
        for file, stored, common in self._overlaps(name, region):
            if file not in self._listings:
                self._listings[file] = {piece.key: piece for piece in list_tensors(self.path / file)}
            if (source := self._listings[file].get(piece_key(kind, name, stored))) is None:
                raise DamagedError(f"{self.path} is damaged: {file} lacks a piece of {name}")
            out[as_slices(_relative(common, region))] = source.read(_relative(common, stored))
        if out.isnan().any():
            raise DamagedError(f"{self.path} is damaged: its pieces leave a gap in {name}")
        return out

    def whole(self, name: str) -> Tensor:
        shape = self.tensors[name].shape
        return self.read("weight", name, tuple(map(range, shape)), torch.empty(shape, dtype=self.dtype))

    def _overlaps(self, name: str, region: Region) -> Iterator[tuple[str, Region, Region]]:
        for file, stored in self._pieces[name]:
            pairs = zip(stored, region, strict=True)
            common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
            if all(common):
                yield file, stored, common


def newest_sound(
    folder: Path, steps: list[int], open_one: Callable[[Path], Checkpoint], note: Callable[[str], None]
) -> Checkpoint:
    """Return the first of ``steps`` that opens, with a note for each damaged one before it."""
    faults = []
    for step in steps:
        try:
            checkpoint = open_one(checkpoint_path(folder, step))
        except DamagedError as error:
            faults.append(f"{checkpoint_path(folder, step)} is damaged: {error}")
            continue
        for fault in faults:
            note(f"{fault}; using step {step}")
        return checkpoint
    raise InputError("; ".join([*faults, f"{folder} has no sound checkpoint"]))


def _read_manifest(path: Path) -> Json:
    try:
        manifest = json.loads(path.read_bytes())
        version, digest = manifest["format"], manifest.pop("sha256")
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedError(f"{path.name} is missing or cannot be read") from None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path} has format {version}, and this isoshard reads up to {FORMAT}; upgrade it")
    if digest != _digest(manifest):
        raise DamagedError(f"{path.name} does not match its checksum")
    return manifest


def _digest(contents: Json) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def _relative(region: Region, origin: Region) -> Region:
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(region, origin, strict=True))
