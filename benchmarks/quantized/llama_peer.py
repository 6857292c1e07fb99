"""A Llama under llama.cpp, quantized by its own tool.

Built by GCC 12 it dies of an illegal instruction on AMX, unless `CXXFLAGS="-fno-tree-dse -fno-dse"`.
conda-forge's build has no AVX2, and is several times slower.
"""

import ctypes
import pathlib
import tempfile

import gguf
import llama_cpp
import numpy as np

from examples import llama

_KINDS = {"int8": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "int4": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


@llama_cpp.llama_log_callback
def _ignore(*_: object) -> None:
    pass


def _write(path: pathlib.Path, config: llama.Config, weights: llama.Weights, slots: int) -> None:
    writer, names = (
        gguf.GGUFWriter(path, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
    )
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(len(weights["embed_tokens.weight"]))
    writer.add_context_length(slots)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(len(weights["layers.0.mlp.up_proj.weight"]))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for name, stored in weights.items():
        array = np.asarray(stored, np.float16 if stored.ndim > 1 else np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbours, and not halves.
            array = (
                array.reshape(-1, 2, config.depth // 2, config.hidden_size)
                .swapaxes(1, 2)
                .reshape(array.shape)
            )
        writer.add_tensor(names.get_name(name if "lm_head" in name else f"model.{name}", [".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Peer:
    def __init__(
        self, config: llama.Config, weights: llama.Weights, kind: str, slots: int, threads: int
    ) -> None:
        llama_cpp.llama_log_set(_ignore, None)
        llama_cpp.llama_backend_init()
        quantizing, loading = (
            llama_cpp.llama_model_quantize_default_params(),
            llama_cpp.llama_model_default_params(),
        )
        quantizing.ftype = _KINDS[kind]
        with tempfile.TemporaryDirectory() as folder:
            floats, codes = (pathlib.Path(folder, name) for name in ("floats.gguf", "codes.gguf"))
            _write(floats, config, weights, slots)
            if llama_cpp.llama_model_quantize(bytes(floats), bytes(codes), ctypes.byref(quantizing)):
                raise RuntimeError("llama.cpp cannot quantize the model")
            self._model = llama_cpp.llama_model_load_from_file(bytes(codes), loading)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = slots, threads, threads
        self._context, self._words = (
            llama_cpp.llama_init_from_model(self._model, options),
            len(weights["embed_tokens.weight"]),
        )

    def read(self, tokens: np.ndarray, start: int) -> list[np.ndarray]:
        """The logits after some tokens, which follow the first `start` of the cache."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, start, -1)
        given = (llama_cpp.llama_token * len(tokens))(*tokens.tolist())
        if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(given, len(tokens))):
            raise RuntimeError("llama.cpp cannot decode")
        return [np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), (self._words,))]

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)
