"""The GGUF files of gguf_folders.py's models, as llama.cpp and its package read and change them."""

import functools
import re
import struct

import gguf
import numpy
import torch
from transformers import AutoModelForCausalLM

import llama_cpp
import text_support
from gguf_folders import export, save

TEXTS = [
    *text_support.CORPUS,
    " two  spaces,\ttabs\r\nand line ends \n",
    "I'M here; we'VE 3.14159 ÷ 1,000,000 = ½",
    "🙂👩‍👩‍👧 ไทย हिन्दी",
]


def tensors_of(file):
    """Float tensors, or the bytes of quantized ones."""
    return {tensor.name: numpy.array(tensor.data) for tensor in gguf.GGUFReader(file).tensors}


def mxfp4_tensors(file):
    """The names of the stacks of experts in that type, which the package cannot read."""
    entry = rb"(blk\.\d+\.ffn_[a-z]+_exps\.weight)\x03\0\0\0.{24}" + re.escape(
        struct.pack("<I", 39)
    )
    return [name.decode() for name in re.findall(entry, file.read_bytes(), re.DOTALL)]


def dequantized(file):
    """By llama.cpp, which leaves some tensors unchanged."""
    return tensors_of(llama_cpp.quantize(file, f"{file}.f32", "F32", "--allow-requantize"))


def rewrite(source, target, tensors=None, **changes):
    """Copies a file. `tensors` maps names to an array, to (bytes, shape, type), or to None for
    none. A key of `changes` has __ for each dot, and is dropped if its value is None."""
    reader = gguf.GGUFReader(source)
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    kept = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    writer = gguf.GGUFWriter(target, "")
    writer.kv_data[0].clear()
    for key, field in kept.items():
        if key not in changes:
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in changes.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if kind.name == "INT32" else kind
            )
    own = {each.name: (each.data, each.shape[::-1], each.tensor_type) for each in reader.tensors}
    for name, tensor in (own | (tensors or {})).items():
        if isinstance(tensor, tuple):
            data, shape, kind = tensor
            writer.add_tensor(name, data.view(numpy.int8), [int(each) for each in shape], kind)
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


class Exported:
    """A folder, and its export in f32."""

    def __init__(self, name, place, **changes):
        self.folder = save(name, place / "model", **changes)
        self.file = export(place / "model.gguf", model=self.folder, type="f32")
        self.quantized = functools.cache(self._quantized)

    def _quantized(self, kind, *options):
        """By llama-quantize."""
        target = self.file.with_name(f"model-{abs(hash(options))}-{kind}.gguf")
        return llama_cpp.quantize(self.file, target, kind, *options)

    def with_values_of(self, file):
        """transformers' model with that file's weights. Each is found by its value in the f32 file,
        so that this knows nothing of the tensors' names and orders."""
        rounded = dequantized(file)
        by_values = {}
        for name, tensor in tensors_of(self.file).items():
            if tensor.ndim == 1:
                continue
            width = tensor.shape[-1]
            for row, new in zip(
                *(each.reshape(-1, width) for each in (tensor, rounded[name])), strict=True
            ):
                by_values[numpy.sort(row).tobytes()] = new[row.argsort(kind="stable")]

        model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("_bias"):
                continue
            rows = parameter.data.numpy()
            if model.config.model_type == "gpt_oss" and rows.ndim == 3:
                rows = [row for expert in rows for row in expert.T]
            else:
                rows = rows.T if ".c_" in name else rows.reshape(-1, rows.shape[-1])
            for row in rows:
                row[row.argsort(kind="stable")] = by_values[numpy.sort(row).tobytes()]
        return model
