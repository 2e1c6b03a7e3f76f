"""The one model loader: find a model, pin its revision, and load it when it is first needed."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import huggingface_hub
import torch
import transformers
import xxhash
from huggingface_hub import errors as hub_errors

from cpopt.arrays import check_choice
from croq.errors import CroqError, first_line, require_extra
from croq.kernels import merge_linear_layers
from croq.precision import Dtype, Quantisation
from croq.quantization import check_quantization, quantize_network

# Models with relative positions, such as T5, state no window. Flan-T5 was tuned on this length.
DEFAULT_WINDOW = 2048
# A folder has no commit, so its revision is this and a hash of its content.
FOLDER_REVISION = "content-"
# The files of a folder on which a model's outputs depend.
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "config.json", "tokenizer*", "*.jinja")
_TOKENIZER_FILES = ("*.model", "vocab.*", "merges.txt", "*_tokens*.json")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Where and how precisely a model runs. This belongs to a machine, not to a saved file."""

    device: str = "auto"
    dtype: str = "auto"


class PinnedModel:
    """A model from the Hugging Face Hub or a folder. No code of its own is ever run."""

    _files: tuple[str, ...] = _MODEL_FILES + _TOKENIZER_FILES
    _kind = "a causal or encoder-decoder model that transformers supports"

    def __init__(
        self, name: str, *, revision: str | None = None, hardware: Hardware | None = None
    ) -> None:
        hardware = hardware or Hardware()
        self.device = choose_device(hardware.device)
        self.dtype = choose_dtype(hardware.dtype, self.device)
        folder = Path(name).expanduser()
        self.is_folder = folder.is_dir()
        self.name = str(folder.resolve()) if self.is_folder else name
        if self.is_folder and revision and not revision.startswith(FOLDER_REVISION):
            raise CroqError(f"revision={revision!r} is for Hub models, but {name} is a folder.")
        with self._explaining_failures():
            self.revision = (
                _digest(folder, self._files) if self.is_folder else _commit(name, revision)
            )

    @property
    def arithmetic(self) -> list[str]:
        """What decides the rounding of its outputs."""
        return [self.device.type, str(self.dtype)]

    def files(self) -> list[Path]:
        """Return what a copy of the folder needs."""
        return _matching(Path(self.name), (*self._files, "*.json"))

    @property
    def _source(self) -> dict[str, Any]:
        return {"revision": None if self.is_folder else self.revision, "trust_remote_code": False}

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except CroqError:
            raise
        except Exception as error:
            raise CroqError(_explain(self.name, self._kind, error)) from error


class EncoderModel(PinnedModel):
    """An embedder or a reranker, for sentence-transformers."""

    _files = (
        *PinnedModel._files,
        "modules.json",
        "*sentence*.json",
        "*_*/*.json",
        "*_*/*.safetensors",
    )
    _kind = "a model that sentence-transformers supports"

    def load(self, loader: str) -> Any:
        """`loader` names a class of sentence-transformers, which is slow to import."""
        import sentence_transformers

        with self._explaining_failures():
            return getattr(sentence_transformers, loader)(
                self.name,
                device=str(self.device),
                model_kwargs={"dtype": self.dtype},
                **self._source,
            ).eval()


class LocalModel(PinnedModel):
    """A language model."""

    def __init__(
        self,
        name: str,
        *,
        revision: str | None = None,
        quantize: str | None = None,
        hardware: Hardware | None = None,
    ) -> None:
        if quantize is not None:
            check_choice("quantize", quantize, get_args(Quantisation))
        self.quantize = quantize
        super().__init__(name, revision=revision, hardware=hardware)
        with self._explaining_failures():
            self.config: Any = transformers.AutoConfig.from_pretrained(self.name, **self._source)
        self.is_encoder_decoder = bool(self.config.is_encoder_decoder)
        is_encoder = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if is_encoder and not self.is_encoder_decoder:
            raise CroqError(
                f"{name} is a text encoder, and cannot write an answer. Use a causal or "
                "encoder-decoder model, such as google/flan-t5-base. An embedder is named "
                "embed:NAME, and a reranker rerank:NAME."
            )

    @property
    def text_config(self) -> Any:
        """The settings of the part that reads the prompt."""
        if self.is_encoder_decoder and not hasattr(self.config, "encoder"):
            return self.config
        return getattr(self.config, "encoder", self.config).get_text_config()

    @property
    def window(self) -> int:
        return getattr(self.text_config, "max_position_embeddings", None) or DEFAULT_WINDOW

    @cached_property
    def tokenizer(self) -> Any:
        with self._explaining_failures():
            return transformers.AutoTokenizer.from_pretrained(self.name, **self._source)

    def load(self, *, merge_projections: bool = False) -> Any:
        """Return a new copy of the network, ready for inference.

        `merge_projections` is for a network that one thread at a time runs.
        """
        check_quantization(self.quantize, self.device)
        network = self.read_network().eval().requires_grad_(False)
        if merge_projections:
            merge_linear_layers(network, includes_mlp=self.quantize is not None)
        with self._explaining_failures():
            # Layers are quantised one at a time, so the device never holds all 16-bit weights.
            quantize_network(network, self.quantize, self.device)
            return network if self._uses_bitsandbytes else network.to(self.device)

    @property
    def _uses_bitsandbytes(self) -> bool:
        return self.quantize in ("4bit", "8bit")

    def read_network(self) -> Any:
        """Return the checkpoint's network: on the CPU, unless bitsandbytes places it."""
        settings: dict[str, Any] = {"dtype": self.dtype, "output_loading_info": True}
        if getattr(self.text_config, "attn_logit_softcapping", None):
            # The fused attention kernel cannot apply Gemma-2's cap on attention logits.
            settings["attn_implementation"] = "eager"
        if self._uses_bitsandbytes:
            settings |= {"quantization_config": self._quantisation(), "device_map": self.device}
        loader: Any = (
            transformers.AutoModelForSeq2SeqLM
            if self.is_encoder_decoder
            else transformers.AutoModelForCausalLM
        )
        with self._explaining_failures():
            network, report = loader.from_pretrained(self.name, **self._source, **settings)
        if report["missing_keys"]:
            raise CroqError(
                f"{self.name} has no weights for {min(report['missing_keys'])}, so its answers "
                "would be random. Use a checkpoint that was trained to generate text."
            )
        return network

    def _quantisation(self) -> Any:
        require_extra("quant", f"quantize={self.quantize!r}", "bitsandbytes", "accelerate")
        if self.quantize == "8bit":
            # Outlier columns are picked per batch, which would tie a score to its neighbours.
            return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
        return transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self.dtype
        )


def _explain(name: str, kind: str, error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        match cause:
            case hub_errors.GatedRepoError():
                return (
                    f"The model {name} is gated. Accept its terms at "
                    f"https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN."
                )
            case hub_errors.RevisionNotFoundError():
                return f"The model {name} has no such revision. Check --revision."
            case hub_errors.RepositoryNotFoundError() | hub_errors.HFValidationError():
                return (
                    f"There is no model {name}, as a folder or on the Hugging Face Hub. Check the "
                    "name; if it is private, run `hf auth login` or set HF_TOKEN."
                )
            case hub_errors.HfHubHTTPError() | hub_errors.LocalEntryNotFoundError():
                return (
                    f"Cannot download the model {name} ({first_line(cause)}). Check its name and "
                    "your connection; if it is gated or private, run `hf auth login`."
                )
        cause = cause.__cause__
    return (
        f"Cannot load the model {name} ({first_line(error)}). Use {kind}, and that fits in memory."
    )


def _commit(name: str, revision: str | None) -> str:
    if revision and revision.startswith(FOLDER_REVISION):
        raise CroqError(
            f"The fit used a model from a folder, and there is no folder {name}. Say where it is "
            "now with --scorer or --chooser."
        )
    # The Hub's cache keeps each file under the commit that it came from.
    return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent.name


def _matching(folder: Path, globs: tuple[str, ...]) -> list[Path]:
    return sorted({path for glob in globs for path in folder.glob(glob) if path.is_file()})


def _digest(folder: Path, files: tuple[str, ...]) -> str:
    if not (folder / "config.json").is_file():
        raise CroqError(f"{folder} has no config.json. Give the folder that holds the model.")
    whole = xxhash.xxh3_128()
    for path in _matching(folder, files):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, xxhash.xxh3_128).digest())
    return FOLDER_REVISION + whole.hexdigest()


def choose_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise CroqError(
            f"device={name!r} is unknown. Use auto, cpu, cuda, cuda:N or mps."
        ) from error
    is_here = accelerator is not None and accelerator.type == device.type
    if device.type != "cpu" and not (
        is_here and (device.index or 0) < torch.accelerator.device_count()
    ):
        raise CroqError(f"device={name!r} is not available on this machine. Use 'auto'.")
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Pick bfloat16 where the hardware has it. float16 overflows in T5 and Gemma, so never that."""
    check_choice("dtype", name, get_args(Dtype))
    if name != "auto":
        return getattr(torch, name)  # type: ignore[no-any-return]
    match device.type:
        case "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        case "mps":
            native = torch.backends.mps.is_macos_or_newer(14, 0)
        case _:
            has = torch.cpu.get_capabilities().get
            # Without oneDNN, as on macOS, bfloat16 matrix products are slow on any processor.
            native = torch.backends.mkldnn.is_available() and any(
                map(has, ("avx512_bf16", "amx_bf16", "bf16"))
            )
    return torch.bfloat16 if native else torch.float32
