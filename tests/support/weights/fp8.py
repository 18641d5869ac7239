"""These helpers write FP8 checkpoints in each published form, and run transformers with the same rounding."""

import json
import re
import shutil
from functools import partial

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from tests.support import reference

FP8 = torch.float8_e4m3fn
# Each form maps to the compressed-tensors preset that writes it, or to None if it is written by hand.
FORMS = {"dynamic": "FP8_DYNAMIC", "static": "FP8", "fp8-tensor": None, "fp8-block": None, "modelopt": None}
IGNORED = r".*(lm_head|proj_out|vis|projector|connector|\.encoder\.|in_proj_[ab]|expert_gate)"
BLOCK = (48, 80)  # this scaling block is not square, and divides no matrix evenly


def tensors_of(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def save(source, folder, tensors, **config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*safetensors*"), dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def is_quantized(name, tensor):
    return tensor.dim() == 2 and not re.match(IGNORED, name) and "embed" not in name and ".gate." not in name


def write(form, source, folder):
    """Writes an FP8 checkpoint and a float32 one of the same values, and returns both folders.

    The rows differ in magnitude, as real ones do.
    """
    tensors = tensors_of(source)
    generator = torch.Generator().manual_seed(0)
    matrices = {
        name: (t * (0.4 + torch.rand(len(t), 1, generator=generator))).bfloat16()
        for name, t in sorted(tensors.items())
        if is_quantized(name, t)
    }
    quantized, config = _by_the_package(FORMS[form], matrices) if FORMS[form] else _by_hand(form, matrices)
    plain = dict(tensors)
    for name in matrices:
        scale = quantized.get(f"{name}_scale")
        if scale is None:
            rows, columns = matrices[name].shape
            scale = quantized[f"{name}_scale_inv"].kron(torch.ones(BLOCK))[:rows, :columns]
        plain[name] = quantized[name].float() * scale.float()
    # Qwen publishes the stacked experts of Qwen3-VL with block scales.
    for name in [name for name in tensors if form == "fp8-block" and re.search(r"experts\.\w+_proj$", name)]:
        experts, _ = _by_hand(form, {str(index): matrix for index, matrix in enumerate(tensors[name])})
        indices = range(len(tensors[name]))
        codes, scales = (torch.stack([experts[f"{i}{end}"] for i in indices]) for end in ("", "_scale_inv"))
        quantized |= {name: codes, f"{name}_scale_inv": scales}
        plain[name] = (
            codes.float() * scales.kron(torch.ones(1, *BLOCK))[:, : codes.shape[1], : codes.shape[2]]
        )
    save(
        source,
        folder / "fp8",
        tensors | quantized,
        **({} if form == "modelopt" else {"quantization_config": config}),
    )
    if form == "modelopt":
        (folder / "fp8/hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    return folder / "fp8", save(source, folder / "plain", plain)


def _input_scale(name):
    return torch.tensor(24 / 448 * (1.5 if "k_proj" in name else 3 if "down" in name else 1))


def _by_the_package(preset, matrices):
    model = torch.nn.Sequential(
        *(torch.nn.Linear(*t.shape[::-1], False, dtype=t.dtype) for t in matrices.values())
    )
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    for (name, matrix), module in zip(matrices.items(), model, strict=True):
        module.weight.data = matrix
        rows = matrix if scheme.weights.strategy == "channel" else matrix.view(1, -1)
        scale, _ = calculate_qparams(rows.amin(1), rows.amax(1), scheme.weights)
        module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(_input_scale(name))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    names = [name.removesuffix("weight") for name in matrices]
    tensors = {names[int(key.split(".")[0])] + key.split(".")[1]: t for key, t in model.state_dict().items()}
    config = compressor.quantization_config.model_dump(mode="json")
    return tensors, config | {"ignore": [f"re:{IGNORED}"]}


def _by_hand(form, matrices):
    tensors = {}
    for name, matrix in matrices.items():
        if form == "fp8-block":
            padding = (0, -matrix.shape[1] % BLOCK[1], 0, -len(matrix) % BLOCK[0])
            largest = torch.max_pool2d(torch.nn.functional.pad(matrix.float().abs(), padding)[None], BLOCK)[0]
            tensors[f"{name}_scale_inv"] = largest / 448 * (1 + torch.arange(largest.shape[1]) % 3)
            scale = tensors[f"{name}_scale_inv"].kron(torch.ones(BLOCK))[: len(matrix), : matrix.shape[1]]
        else:
            tensors[f"{name}_scale"] = scale = matrix.float().abs().max() / 448
        if form == "modelopt":
            tensors[name.replace("weight", "input_scale")] = _input_scale(name)
            if "k_proj" in name:
                tensors[name.replace("weight", "k_scale")] = torch.tensor(0.03)
        tensors[name] = (matrix / scale).clamp(-448, 448).to(FP8)
    if form == "modelopt":
        return tensors, {"quant_algo": "FP8", "exclude_modules": ["lm_head", "vision_model*"]}
    config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "modules_to_not_convert": ["vision_model"],
    }
    return tensors, config | ({"weight_block_size": BLOCK} if form == "fp8-block" else {})


def rounded(x, scale=None):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 448 if scale is None else scale
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


def _rounded_experts(experts, rounds_weights, x, routes, shares):
    """Stands in for the forward pass of transformers' stacked experts, and rounds each matmul's input."""
    gate_up, down = (rounded(t) if rounds_weights else t for t in (experts.gate_up_proj, experts.down_proj))
    gate, up = torch.einsum("th,tkoh->tko", rounded(x), gate_up[routes]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", rounded(experts.act_fn(gate) * up), down[routes], shares)


def with_rounding(plain, weights=False, inputs=None, cache=False):
    """Returns the float32 transformers model with FP8 rounding. `inputs` is "token" or "static"."""
    model = reference.fresh(plain)
    for name, module in model.model.named_modules():
        if isinstance(module, torch.nn.Linear) and not re.match(IGNORED, name):
            if weights:
                module.weight.data = rounded(module.weight.data)
            if inputs:
                scale = _input_scale(name) if inputs == "static" else None
                module.register_forward_pre_hook(lambda _, args, scale=scale: rounded(args[0], scale))
            if cache and name.endswith(("k_proj", "v_proj")):
                module.register_forward_hook(lambda _, args, output: rounded(output))
        if name.endswith(".experts") and hasattr(module, "down_proj") and inputs:
            module.forward = partial(_rounded_experts, module, weights)
    return model


def errors(plain, conversations, results, **rounding):
    """Returns the mean logprob errors of the engine and of transformers with `rounding`, against `plain`."""
    model, ours, theirs = with_rounding(plain, **rounding), [], []
    for chat, result in zip(conversations, results, strict=True):
        (output,) = result.outputs
        exact = reference.score(plain, chat, output.token_ids).log_softmax(-1)
        noisy = model.score(chat, output.token_ids).log_softmax(-1)
        for step, entries in enumerate(output.logprobs):
            for token, entry in entries.items():
                ours.append(entry.logprob - exact[step, token])
                theirs.append(noisy[step, token] - exact[step, token])
    return float(torch.tensor(ours).abs().mean()), float(torch.tensor(theirs).abs().mean())
