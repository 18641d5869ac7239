"""These tests widen single 4-bit matrices, and check which configs and tensors are refused."""

import json
import shutil

import pytest
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from huggingface_hub import errors as hub_errors
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from hpu_mm import ConfigError, ModelError
from hpu_mm.config import EngineConfig
from hpu_mm.loading import checkpoint as checkpoint_module
from hpu_mm.loading import int4 as widening
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.quantization import read_quantization
from hpu_mm.loading.tensor_sources import TensorFiles
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support.weights import int4
from tests.support.weights.int4 import Scheme

LAYOUTS = ("awq", "gptq", "gptq_v2", "pack-quantized")
MATRIX = torch.randn(24, 64, generator=torch.Generator().manual_seed(0))
AWQ, GPTQ, PACKED = (int4.config_of(Scheme(layout)) for layout in ("awq", "gptq", "pack-quantized"))
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int", "sym": False}


def opened(folder, tensors, config, **files):
    """Returns the tensor source of a checkpoint with the one module `m`. `files` are further JSON files."""
    for name, content in {"config": {"quantization_config": config}, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    save_file({f"m.{name}": x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    return TensorFiles([folder / "model.safetensors"], read_quantization(Checkpoint(str(folder))))


def widened(folder, tensors, config, shape=MATRIX.shape, **files):
    return opened(folder, tensors, config, **files).read("m.weight", tuple(shape), ())


def packed(scheme):
    codes = int4.rounded(MATRIX, scheme)
    return int4.pack(codes, scheme), codes.values()


# AutoAWQ 0.2.9 and GPTQModel 7.7.0 wrote these words of `qweight` and `qzeros` for the matrix below.
GPTQ_CODES = "76543210 a9876543 dcba9876 0fedcba9 3210fedc 6543210f 98765432 cba98765"
LIBRARY_WORDS = {
    "awq": ("5f932c60 60a43d71 71b54e82 82c65f93 93d760a4 a4e871b5 b5f982c6 c60a93d7", "80f01095"),
    "gptq": (GPTQ_CODES, "6fefe7f4"),
    "gptq_v2": (GPTQ_CODES, "8100f905"),
}


@pytest.mark.parametrize("layout", LIBRARY_WORDS)
def test_the_words_that_each_library_writes(tmp_path, layout):
    codes = (3 * torch.arange(8)[:, None] + torch.arange(8)) % 16
    zeros = torch.tensor([5, 0, 9, 15, 0, 0, 1, 8])[:, None]
    scheme = Scheme(layout, group_size=8)
    tensors = int4.pack(int4.Codes(codes, zeros, torch.ones(8, 1).half(), torch.zeros(8).long()), scheme)
    words = (
        " ".join(f"{x % 2**32:08x}" for x in tensors[name].flatten().tolist())
        for name in ("qweight", "qzeros")
    )
    assert tuple(words) == LIBRARY_WORDS[layout]
    assert widened(tmp_path, tensors, int4.config_of(scheme), (8, 8)).equal((codes - zeros).float())


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", [16, -1])
def test_compressed_tensors_decompresses_to_the_same_weights(tmp_path, symmetric, group_size):
    scheme = Scheme("pack-quantized", symmetric, group_size)
    tensors, _ = packed(scheme)
    exact = tensors | {"weight_scale": tensors["weight_scale"].float()}
    theirs = PackedQuantizationCompressor.decompress(exact, int4.library_scheme(scheme))["weight"]
    assert widened(tmp_path, tensors, int4.config_of(scheme)).equal(theirs)


@settings(max_examples=150)
@given(st.data())
def test_any_slice_of_any_matrix_is_exact(tmp_path_factory, data):
    """The sizes need not fill a word or a group, and a rank's slice may start and end anywhere."""
    layout = data.draw(st.sampled_from(LAYOUTS))
    size = data.draw(st.sampled_from([-1, 4, 12, 16, 32]))
    scheme = Scheme(layout, data.draw(st.booleans()), size, layout != "awq" and data.draw(st.booleans()))
    outputs = data.draw(st.integers(1, 25)) * (8 if layout == "awq" else 7)
    inputs = data.draw(st.integers(1, 100) | st.sampled_from([48, 96]))
    matrix = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(inputs))
    codes = int4.rounded(matrix, scheme)
    source = opened(tmp_path_factory.mktemp("matrix"), int4.pack(codes, scheme), int4.config_of(scheme))
    assert source.shapes == {"m.weight": matrix.shape}
    part = tuple(slice(*sorted(data.draw(st.integers(0, n)) for _ in range(2))) for n in matrix.shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(widening, "_CHUNK", 1)
        for cut in ((), part[:1], part):
            assert source.read("m.weight", matrix.shape, cut).equal(codes.values()[cut])


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


@pytest.mark.parametrize(
    ("scheme", "config", "files"),
    [
        (Scheme("awq"), None, {"quant_config": {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}}),
        (Scheme("awq"), without(AWQ, "version") | {"backend": "autoawq"}, {}),
        (Scheme("gptq"), None, {"quantize_config": {"bits": 4, "group_size": 32, "desc_act": False}}),
        (Scheme("gptq"), without(GPTQ, "quant_method", "checkpoint_format"), {}),
        (Scheme("gptq"), {"bits": 4}, {"quantize_config": GPTQ}),
        (Scheme("gptq"), GPTQ | {"bits": "4", "group_size": 32.0, "data_type": None}, {}),
        (Scheme("gptq"), AUTO_ROUND | {"packing_format": "auto_round:gptq"}, {}),
        (Scheme("awq"), AUTO_ROUND | {"packing_format": "auto_round:awq"}, {}),
        (Scheme("gptq_v2"), without(GPTQ, "checkpoint_format") | {"format": "gptq_v2"}, {}),
        (
            Scheme("gptq_v2"),
            without(GPTQ, "checkpoint_format"),
            {"quantize_config": GPTQ | {"checkpoint_format": "gptq_v2"}},
        ),
        (Scheme("gptq_v2", symmetric=True), GPTQ | {"sym": True}, {}),  # The config names the wrong zeros.
        (Scheme("gptq"), GPTQ | {"sym": True}, {}),  # The zeros show that the config is wrong.
        (Scheme("gptq"), AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, {}),
        (Scheme("gptq_v2"), AUTO_ROUND | {"packing_format": "auto_round"}, {}),
        (
            Scheme("awq"),
            AUTO_ROUND
            | {
                "packing_format": "auto_round:auto_awq",
                "extra_config": {"gate": {"bits": 16, "data_type": "fp"}},
            },
            {},
        ),
    ],
)
def test_each_way_to_write_the_settings(tmp_path, scheme, config, files):
    tensors, values = packed(scheme)
    assert widened(tmp_path, tensors, config, **files).equal(values)


def test_tensors_as_older_releases_wrote_them(tmp_path):
    tensors, values = packed(Scheme("gptq", symmetric=True))
    lean = without(tensors, "g_idx", "qzeros") | {"scales": -tensors["scales"]}
    assert widened(tmp_path, lean, GPTQ | {"sym": True}).equal(-values)

    codes = int4.rounded(MATRIX, Scheme("pack-quantized"))
    tensors = int4.pack(codes, Scheme("pack-quantized"))
    tensors |= {"weight_zero_point": (codes.zeros - 8).to(torch.int8), "weight_g_idx": torch.full((64,), -1)}
    assert widened(tmp_path, tensors, PACKED).equal(codes.values())

    one_scale = without(tensors, "weight_g_idx") | {"weight_scale": torch.tensor([0.5])}
    one_scale["weight_zero_point"] = torch.tensor([-3], dtype=torch.int8)
    assert widened(tmp_path, one_scale, PACKED).equal((codes.codes - 5) / 2)


@pytest.mark.parametrize(("layout", "index"), [("gptq", "g_idx"), ("pack-quantized", "weight_g_idx")])
def test_scattered_groups_are_refused_without_their_index(tmp_path, layout, index):
    scheme = Scheme(layout, desc_act=True)
    with pytest.raises(ModelError, match="has no g_idx"):
        widened(tmp_path, without(packed(scheme)[0], index), int4.config_of(scheme))


@pytest.mark.parametrize(
    ("layout", "config"), [("awq", None), ("pack-quantized", None), ("gptq", PACKED), ("pack-quantized", AWQ)]
)
def test_packed_tensors_ask_for_the_config_that_declares_them(tmp_path, layout, config):
    with pytest.raises(ModelError, match="does not declare; restore the quantization_config"):
        opened(tmp_path, packed(Scheme(layout))[0], config)


def test_static_groups_need_no_index(tmp_path):
    tensors, values = packed(Scheme("gptq"))
    config = GPTQ | {"desc_act": True, "static_groups": True}
    assert widened(tmp_path, without(tensors, "g_idx"), config).equal(values)


def test_a_quoted_false_does_not_make_a_matrix_symmetric(tmp_path):
    with pytest.raises(ModelError, match="has no zero points"):
        widened(tmp_path, without(packed(Scheme("gptq"))[0], "qzeros"), GPTQ | {"sym": "false"})


@pytest.mark.parametrize(("bias", "is_accepted"), [(0.0, True), (0.1, False)])
def test_a_bias_that_the_model_lacks_must_be_zero(tmp_path, bias, is_accepted):
    source = opened(tmp_path, packed(Scheme("gptq"))[0] | {"bias": torch.full((24,), bias)}, GPTQ)
    source.elements_read["m.weight"] = MATRIX.numel()
    if is_accepted:
        source.require_all_read("^$")
    else:
        with pytest.raises(ModelError, match=r"unread, such as m\.bias"):
            source.require_all_read("^$")


def changed_group(**changes):
    group = PACKED["config_groups"]["group_0"]
    other = group | changes | {"weights": group["weights"] | changes.get("weights", {})}
    return PACKED | {"config_groups": {"group_0": group, "group_1": other}}


@pytest.fixture
def configs(checkpoint, tmp_path):
    """Returns a function that resolves a model of which only the config files exist."""
    folder = shutil.copytree(
        checkpoint("llama-tiny"), tmp_path / "m", ignore=shutil.ignore_patterns("model*")
    )
    stored = json.loads((folder / "config.json").read_text())

    def resolve(config, setting=None, **more):
        (folder / "config.json").write_text(json.dumps(stored | {"quantization_config": config} | more))
        return ResolvedConfig.read(EngineConfig(model=folder, quantization=setting))

    resolve.folder = folder
    return resolve


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (AWQ | {"version": "GEMV"}, "awq, in the gemv format"),
        (AWQ | {"version": "gemv_fast"}, "gemv_fast"),
        (AWQ | {"version": "marlin"}, "marlin"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "awq, with 8-bit"),
        (GPTQ | {"bits": 3}, "gptq, with 3-bit"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "gptq, with 8-bit"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "bitblas"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "words of int16"),
        (GPTQ | {"rotation": "hadamard"}, "gptq with rotated weights"),
        (GPTQ | {"activation": {"bits": 8}}, "quantized activations"),
        (GPTQ | {"group_size": "all"}, "group_size in the quantization config must be an integer, not 'all'"),
        ({"bits": 4, "group_size": 32}, "has no quant_method; add"),
        (GPTQ | {"dynamic": ["down_proj"]}, "cannot be read"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "auto_round:llm_compressor"),
        (AUTO_ROUND | {"packing_format": "auto_round", "data_type": "mx_fp"}, "4-bit mx_fp"),
        (AUTO_ROUND | {"packing_format": "auto_round", "rotation_config": {"size": 32}}, "rotated"),
        (changed_group(weights={"num_bits": 8}), "int4 and int8 weights"),
        (changed_group(weights={"num_bits": 8, "type": "float"}), "float8 and int4 weights"),
        (changed_group(weights={"type": "float"}, format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (changed_group(weights={"type": "float"}, format="mxfp4-pack-quantized"), "mxfp4-pack-quantized"),
        (changed_group(format="marlin-24"), "marlin-24"),
        (changed_group(weights={"strategy": "block"}), "scaled by block"),
        (changed_group(input_activations={"num_bits": 8}), "quantized activations"),
        (PACKED | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotated weights"),
        (PACKED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse weights"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "by bitsandbytes"),
        *(
            ({"quant_method": x, "bits": 4}, f"by {x}")
            for x in ("mxfp4", "exl2", "hqq", "quark", "paroquant")
        ),
    ],
)
def test_another_packing_is_refused_by_name_without_its_weights(configs, config, name):
    with pytest.raises(ModelError, match=name):
        configs(config)


def test_mlx_and_gguf_are_refused_by_name(configs):
    mlx = {"bits": 4, "group_size": 64}
    with pytest.raises(ModelError, match="by MLX"):
        configs(mlx, quantization=mlx)
    (file := configs.folder / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    with pytest.raises(ModelError, match="in the GGUF format"):
        configs(None).tensor_files()
    (configs.folder / "config.json").unlink()
    for model in (configs.folder, file):
        with pytest.raises(ModelError, match="in the GGUF format"):
            Checkpoint(str(model))


def test_a_hub_repository_of_gguf_files_is_refused_by_name(monkeypatch):
    def lacks_the_file(*_, **__):
        raise hub_errors.EntryNotFoundError("no such file")

    monkeypatch.setattr(checkpoint_module, "hf_hub_download", lacks_the_file)
    monkeypatch.setattr(checkpoint_module, "list_repo_files", lambda *_, **__: ["README.md", "m-Q4_0.gguf"])
    with pytest.raises(ModelError, match="a/b is in the GGUF format"):
        Checkpoint("a/b")
    monkeypatch.setattr(checkpoint_module, "list_repo_files", lacks_the_file)
    with pytest.raises(ModelError, match="the hub did not provide it"):
        Checkpoint("a/b")


def test_another_tools_file_of_the_same_name_is_ignored(configs):
    calibration = {
        "method": "HOOKS",
        "mode": "QUANTIZE",
        "observer": "maxabs",
    }  # Neural Compressor reads this.
    (configs.folder / "quant_config.json").write_text(json.dumps(calibration))
    assert configs(None).stored_format is None


def test_a_rotation_is_refused_if_only_the_quantizers_file_names_it(configs):
    (configs.folder / "quantize_config.json").write_text(json.dumps(GPTQ | {"rotation": "hadamard"}))
    with pytest.raises(ModelError, match="gptq with rotated weights"):
        configs(GPTQ)


def test_two_files_that_disagree_about_the_zeros_are_refused(configs):
    (configs.folder / "quantize_config.json").write_text(json.dumps(GPTQ | {"checkpoint_format": "gptq_v2"}))
    with pytest.raises(ModelError, match="different formats, gptq and gptq_v2"):
        configs(GPTQ)


@pytest.mark.parametrize(
    ("config", "accepted"),
    [
        (AWQ, {"awq", "awq_marlin", "awq_hpu", "moe_wna16"}),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, {"gptq", "gptq_marlin", "moe_wna16"}),
        (PACKED, {"compressed-tensors", "moe_wna16"}),
        (None, {"compressed-tensors"}),
    ],
)
def test_vllms_name_for_the_method_must_match_the_checkpoint(configs, config, accepted):
    for name in ("awq", "awq_marlin", "awq_hpu", "gptq", "gptq_marlin", "compressed-tensors", "moe_wna16"):
        if name in accepted:
            assert not configs(config, name).has_fp8_weights
        else:
            with pytest.raises(ConfigError, match=r"quantization is .* but .*; leave out quantization"):
                configs(config, name)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("gptq", lambda t: without(t, "scales"), "has no scales"),
        ("gptq", lambda t: without(t, "qzeros"), "has no zero points"),
        ("pack-quantized", lambda t: without(t, "weight_zero_point"), "has no zero points"),
        ("gptq", lambda t: t | {"qweight": t["qweight"].repeat(2, 1)}, "its words hold 128 codes"),
        ("gptq", lambda t: t | {"qzeros": t["qzeros"].repeat(1, 2)}, r"its zeros are I32 \[2, 6\]"),
        ("gptq", lambda t: t | {"g_idx": t["g_idx"] + 1}, "points outside its 2 groups"),
        ("gptq", lambda t: t | {"g_idx": t["g_idx"].float()}, "not a list of integers"),
        ("gptq", lambda t: t | {"weight": MATRIX}, "both packed and unpacked"),
        ("awq", lambda t: packed(Scheme("gptq"))[0], "the 4-bit awq matrix m.weight"),
        (
            "awq",
            lambda t: packed(Scheme("awq", group_size=16))[0],
            "4 groups in 64 inputs, and group_size is 32",
        ),
        ("awq", lambda t: t | {"qweight": t["qweight"].short()}, "is I16"),
        ("awq", lambda t: t | {"scales": t["scales"] / 0}, "not finite"),
        ("awq", lambda t: t | {"act.scales": torch.ones(24)}, r"m.act.scales shows"),
        ("pack-quantized", lambda t: t | {"weight_scale": t["weight_scale"][:8]}, r"scales are \[8, 2\]"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(tmp_path, layout, change, message):
    with pytest.raises(ModelError, match=message):
        widened(tmp_path, change(packed(Scheme(layout))[0]), int4.config_of(Scheme(layout)))
