"""Models, tokenizers and image processors of transformers. No code is taken from a hub or store."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from tilerank.errors import ArgumentError, FormatError, MissingPackageError, NotFoundError
from tilerank.storage.stores.group import LOOSE_FILE

_ATTENTION = ("eager", "sdpa")
_PROCESSORS = {"pixel_values": "AutoImageProcessor", "input_ids": "AutoTokenizer"}


def optional(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise MissingPackageError(
            f'{error.name} is not installed. In the clone, run pip install ".[models]".'
        ) from None


def model_of(given: Any) -> nn.Module:
    """Return the given module, or load the model that has that name or lies in that folder."""
    if isinstance(given, nn.Module):
        return getattr(given, "_orig_mod", given)  # What torch.compile wrapped.
    name, kind, _ = located(given)
    with _loading(name):
        model, about = kind.from_pretrained(
            name, dtype="auto", trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(about["missing_keys"]):
        raise FormatError(
            f"{name} has no values for {missing[0]}, which would be random. Load the model with "
            "the class that fits it, and pass that to compress_model."
        )
    assert isinstance(model, nn.Module)
    return model


def located(given: Any) -> tuple[str, Any, Any]:
    """The name or absolute folder of a model, its class and its configuration."""
    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(
            f"A {type(given).__name__} is not a model. Give a torch.nn.Module, a Hugging Face name "
            "or a folder."
        )
    library, name = optional("transformers"), os.path.expanduser(os.fspath(given))
    if Path(name, "zarr.json").exists():
        raise ArgumentError(f"{name} is already a store of tilerank's. Give the original model.")
    name = os.path.abspath(name) if os.path.isdir(name) else name
    with _loading(name):
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    return name, _model_class((config.architectures or [""])[0]) or library.AutoModel, config


def renaming(model: nn.Module) -> Callable[[str], str]:
    """Return the function from a tensor's name in a checkpoint to its name in the model."""
    rules = optional("transformers.conversion_mapping").get_model_conversion_mapping(model)
    plain = [rule for rule in rules if type(rule).__name__ == "WeightRenaming"]
    return partial(reduce, lambda name, rule: rule.rename_source_key(name)[0], plain)


def file_of(name: str, file: str) -> Path | None:
    """Find a file in a model's folder or download it from the hub. Returns None if it is absent."""
    if os.path.isdir(name):
        return path if (path := Path(name, file)).is_file() else None
    with _loading(name):
        fetch = optional("transformers.utils").cached_file
        found = fetch(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except Exception as error:  # Names, networks and files fail in many ways.
        problem = str(error).strip().partition("\n")[0].rstrip(".")
        raise NotFoundError(
            f"Cannot load the model {name}: {problem}. Give a Hugging Face name, or a folder that "
            "save_pretrained wrote."
        ) from None


def processor_of(model: nn.Module) -> Any:
    """Load the tokenizer or image processor that was saved with the model, if there is one."""
    if not (name := getattr(model, "name_or_path", None)) or not architecture(model):
        return None
    kind = _PROCESSORS.get(str(model.main_input_name), "AutoProcessor")
    if "vision_config" in getattr(model.config, "sub_configs", ()):  # It takes text and images.
        kind = "AutoProcessor"
    with suppress(Exception), quiet():  # A missing processor raises errors of many kinds.
        found = getattr(optional("transformers"), kind).from_pretrained(
            name, trust_remote_code=False
        )
        # From a folder without a vocabulary, transformers makes a tokenizer that knows no word.
        return found if kind != "AutoTokenizer" or len(found) > len(found.all_special_ids) else None
    return None


def architecture(model: nn.Module) -> str | None:
    """The name of its class, if transformers can build that from a configuration."""
    kind = type(model)
    is_theirs = kind.__module__.startswith("transformers.") and _model_class(kind.__name__) is kind
    return kind.__name__ if is_theirs else None


def description(model: Any, digest: str | None = None) -> dict[str, Any]:
    if not architecture(model):
        return {"architecture": None, "source": None, "attention": None}
    return {
        "architecture": architecture(model),
        "source": model.name_or_path or None,
        "source_digest": digest or weights_digest(model),
        "attention": model.config._attn_implementation,
    }


def weights_digest(model: nn.Module) -> str:
    """Hash the parameters as float32, so that widening them does not change the digest."""
    hasher = xxhash.xxh3_128()
    for _, parameter in sorted(model.named_parameters(remove_duplicate=False)):
        hasher.update(parameter.detach().float().cpu().contiguous().numpy().data)
    return hasher.hexdigest()


def disable_saving(model: Any) -> None:
    """Take away the methods of transformers that would destroy factors."""
    if hasattr(model, "save_pretrained"):
        model.save_pretrained, model.tie_weights = _refuse_saving, _already_tied


def _refuse_saving(*arguments: Any, **options: Any) -> None:
    raise ArgumentError(
        "transformers would load this model back with random weights, since it does not know "
        "factors. Copy the store, and load it with tr.load_model."
    )


def _already_tied(*arguments: Any, **options: Any) -> None:
    """Do nothing in place of `tie_weights`, since loading has tied the factors."""


def files_of(model: Any, processor: Any) -> dict[str, bytes]:
    if processor is not None and not hasattr(processor, "save_pretrained"):
        raise ArgumentError(
            "processor has no save_pretrained. Give a tokenizer or an image processor."
        )
    with tempfile.TemporaryDirectory() as folder:
        if processor is not None:
            processor.save_pretrained(folder)
        for name in ("config", "generation_config") if architecture(model) else ():
            if (settings := getattr(model, name, None)) is not None:
                settings.to_json_file(Path(folder, f"{name}.json"))
        paths = sorted(path for path in Path(folder).iterdir() if LOOSE_FILE.fullmatch(path.name))
        return {path.name: path.read_bytes() for path in paths}


def skeleton(fields: Mapping[str, Any], files: Mapping[str, bytes], name: str) -> nn.Module:
    """Build the stored architecture on the meta device, where tensors take no memory."""
    if not fields["architecture"]:
        raise ArgumentError(
            f"{name} does not hold a model of transformers, and no code is stored. Pass an "
            "instance of its class as model=; one made under torch.device('meta') takes no memory."
        )
    if not (kind := _model_class(fields["architecture"])):
        raise FormatError(
            f"{name} holds a {fields['architecture']}, which this release of transformers lacks. "
            "Install another."
        )
    attention = fields["attention"] if fields["attention"] in _ATTENTION else "eager"
    with _unpacked(files) as folder, quiet():
        config = kind.config_class.from_pretrained(folder, attn_implementation=attention)
        with torch.device("meta"):
            model: Any = kind(config)
        if "generation_config.json" in files:
            model.generation_config = optional("transformers").GenerationConfig.from_pretrained(
                folder
            )
    model.name_or_path = model.config.name_or_path = name
    assert isinstance(model, nn.Module)
    return model


def _model_class(name: str) -> Any:
    library = optional("transformers")
    kind = getattr(library, name, None) if name.isidentifier() else None
    return kind if isinstance(kind, type) and issubclass(kind, library.PreTrainedModel) else None


@contextmanager
def _unpacked(files: Mapping[str, bytes]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name in files.keys() & {"config.json", "generation_config.json"}:
            Path(folder, name).write_bytes(files[name])
        yield folder


@contextmanager
def quiet() -> Iterator[None]:
    settings = optional("transformers").logging
    level, had_bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(level)
        if had_bars:
            settings.enable_progress_bar()
