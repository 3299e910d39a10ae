"""Finds a model's config: in a folder, among those that come with NVIDIA's tables, or online."""

from __future__ import annotations

import contextlib
import difflib
import json
from collections.abc import Collection
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from coda_sglang.errors import CommandError

_CONFIG, _QUANTIZATION = "config.json", "hf_quant_config.json"
_BLOCK_FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
_LONG_CONTEXT = {"max_position_embeddings": 262_144}
_DIMENSIONS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_QWEN3_5_SIZES = "27B", "35B-A3B", "122B-A10B", "397B-A17B"
# Checkpoints with the architecture of a bundled model, and the config fields that differ.
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": ("Qwen/Qwen3-30B-A3B", _LONG_CONTEXT),
    "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8": ("Qwen/Qwen3-30B-A3B-FP8", _LONG_CONTEXT),
    "Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8": ("Qwen/Qwen3-Coder-480B-A35B-Instruct", _BLOCK_FP8),
    **{f"Qwen/Qwen3.5-{size}-FP8": (f"Qwen/Qwen3.5-{size}", _BLOCK_FP8) for size in _QWEN3_5_SIZES},
}


class Model(NamedTuple):
    # What `--model-path` takes.
    name: str
    # By file name: the model's config, and ModelOpt's quantization config if there is one.
    files: dict[str, dict[str, Any]]

    @property
    def config(self) -> dict[str, Any]:
        return self.files[_CONFIG]

    @property
    def text_config(self) -> dict[str, Any]:
        return dict(self.config.get("text_config") or self.config)

    @property
    def quantization(self) -> dict[str, Any]:
        return dict(self.config.get("quantization_config") or self.files.get(_QUANTIZATION) or {})

    @property
    def has_draft_layers(self) -> bool:
        fields = "num_nextn_predict_layers", "mtp_num_hidden_layers"
        return any(self.text_config.get(field) for field in fields)

    @property
    def as_plain_config(self) -> dict[str, Any]:
        """The config of a Llama with this model's dimensions."""
        sizes = {key: size for key in _DIMENSIONS if (size := self.text_config.get(key))}
        return {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **sizes}

    def write_to(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_text(json.dumps(content))


def known_models() -> list[str]:
    """Returns the models whose configs need no download."""
    files = (file.name for file in _bundle().iterdir() if not file.name.endswith(_QUANTIZATION))
    bundled = (name.removesuffix(f"_{_CONFIG}").replace("--", "/") for name in files)
    return sorted({*bundled, *_VARIANTS}, key=str.lower)


def find_model(name: str) -> Model:
    if Path(name).is_dir():
        return _read(name, {file: Path(name, file) for file in (_CONFIG, _QUANTIZATION)})
    if (known := known_as(name, known_models())) is None:
        return _download(name)
    base, changes = _VARIANTS.get(known, (known, {}))
    stem = base.replace("/", "--")
    model = _read(known, {file: _bundle() / f"{stem}_{file}" for file in (_CONFIG, _QUANTIZATION)})
    model.config.update(changes)
    return model


def known_as(name: str, names: Collection[str]) -> str | None:
    """Returns the entry of `names` that matches, ignoring case and a missing publisher."""
    return next((n for n in sorted(names) if name.lower() in (n.lower(), _short(n))), None)


def nearest(name: str, names: Collection[str]) -> str:
    by_short = {_short(known): known for known in sorted(names, reverse=True)}
    close = difflib.get_close_matches(_short(name), by_short, 4, cutoff=0)
    return ", ".join(by_short[short] for short in close)


def _short(name: str) -> str:
    return name.lower().rpartition("/")[2]


def _bundle() -> Path:
    return Path(str(resources.files("aiconfigurator_core") / "model_configs"))


def _download(name: str) -> Model:
    from huggingface_hub import errors, hf_hub_download

    try:
        paths = {_CONFIG: Path(hf_hub_download(name, _CONFIG))}
    # The Hub's errors for a bad name, a refusal and a lost connection share no base class.
    except Exception as error:
        raise CommandError(
            f"--model {name} is no folder, and its config could not be had from Hugging Face "
            f"({type(error).__name__}); of the known models (--list), the nearest are "
            f"{nearest(name, known_models())}"
        ) from None
    # Only ModelOpt's checkpoints have this file.
    with contextlib.suppress(errors.EntryNotFoundError, OSError):
        paths[_QUANTIZATION] = Path(hf_hub_download(name, _QUANTIZATION))
    return _read(name, paths)


def _read(name: str, paths: dict[str, Path]) -> Model:
    files = {}
    for file, path in paths.items():
        if file == _CONFIG or path.exists():
            try:
                files[file] = json.loads(path.read_bytes())
            except (OSError, ValueError) as error:
                raise CommandError(f"--model {name}: cannot read {path}: {error}") from None
    if not (isinstance(files[_CONFIG], dict) and files[_CONFIG].get("architectures")):
        raise CommandError(f"--model {name}: {paths[_CONFIG]} names no architectures")
    return Model(name, files)
