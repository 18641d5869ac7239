"""These tests compare the gated DeltaNet with transformers', through the runner's packing of its inputs."""

import random
from functools import cache, partial
from itertools import accumulate
from math import inf, nan

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hpu_mm.backends import delta_rule
from hpu_mm.backends.cpu.widening import WideningKernels
from hpu_mm.backends.select import open_backend
from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Phase
from hpu_mm.config import EngineConfig
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.attention.delta_net import GatedDeltaNet
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.tensor_sources import TensorFiles
from hpu_mm.runner.caches import Caches, NumBlocks
from hpu_mm.runner.graphs import Graphs
from hpu_mm.runner.rollback import RollbackStage, VerifiedRows
from hpu_mm.runner.states import StateSizes, pack_states, state_inputs
from hpu_mm.spec import AttentionSpec, DeltaNetSpec, ModelSpec
from hpu_mm.step import MAX_ROW_SNAPSHOTS, NULL_BLOCK, Row, RowState, Snapshot
from tests.support import on_card
from tests.support.marks import cases

qwen3_5 = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")

SMALL = DeltaNetSpec("state", 2, 8, num_value_heads=6, value_dim=12, conv_size=4)
QWEN_27B = DeltaNetSpec("state", 16, 128, num_value_heads=48, value_dim=128, conv_size=4)
EPS = 1e-6

FORMS = pytest.mark.parametrize("form", ["chunked", "numba"])


def reference_layer(spec, hidden_size):
    torch.manual_seed(0)
    config = qwen3_5.Qwen3_5TextConfig(
        hidden_size=hidden_size,
        linear_num_key_heads=spec.num_kv_heads,
        linear_key_head_dim=spec.head_dim,
        linear_num_value_heads=spec.num_value_heads,
        linear_value_head_dim=spec.value_dim,
        linear_conv_kernel_dim=spec.conv_size,
        rms_norm_eps=EPS,
    )
    layer = qwen3_5.Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False)
    layer.A_log.copy_(torch.linspace(-7, 3, spec.num_value_heads))  # Heads forget at once, or hardly ever.
    layer.dt_bias.normal_()
    layer.norm.weight.uniform_(0.5, 1.5)
    return layer


class Device:
    """A `Device` runs steps of one layer on a state cache whose blocks all start as NaN."""

    def __init__(self, reference, spec, folder, form, blocks=4, query_len=4):
        save_file(reference.state_dict(), folder / "layer.safetensors")
        self.form = form
        config = EngineConfig(model="none", dtype="float32", device="hpu" if form == "card" else "cpu")
        self.backend = backend = open_backend(config)
        weights = Weights(TensorFiles([folder / "layer.safetensors"]), backend)
        self.net = GatedDeltaNet(weights, reference.hidden_size, spec, EPS)
        if form == "numba":  # The weights stay in float32, and these kernels take float32 activations too.
            backend.kernels = WideningKernels()
            self.net.attn = backend.delta_rule(spec, reference.conv1d.weight.squeeze(1).T)
            assert type(self.net.attn) is not delta_rule.DeltaRule
        self.spec = ModelSpec(1, 1, reference.hidden_size, (spec, AttentionSpec("self", 1, 1)))
        self.cache = Caches(self.spec, backend, 1, NumBlocks(0, 0, state=blocks)).layers[0]
        for tensor in self.cache:
            tensor.fill_(nan)
        self.graph = cache(lambda sizes: backend.graph(partial(backend.region(self.forward), sizes)))
        self.query_len = query_len
        graphs = Graphs(backend, BucketPlan({}), 1)
        self.rollback = RollbackStage([self.net.attn], [self.cache], backend, graphs, 20, query_len)

    def forward(self, sizes, x, column, states):
        return self.net(x, ForwardBatch(None, state_inputs(column, sizes)), states)

    @torch.inference_mode()
    def step(self, is_decode, chunks, states, padding=None):
        """Returns each chunk's outputs. `padding` adds (rows, tokens) of NaN, as in a bucket."""
        rows = [Row(0, [0] * len(x), 0, (), state=state) for x, state in zip(chunks, states, strict=True)]
        padding = None if self.form == "numba" else padding
        more_rows, more_tokens = padding or (0, 0)
        more_tokens = more_rows if is_decode else more_tokens
        x = torch.cat([*chunks, torch.full((more_tokens, self.spec.hidden_size), nan)])
        sizes = StateSizes.padded(self.spec, is_decode, len(rows) + more_rows, len(x))
        sizes = sizes if padding else sizes.trimmed(rows)
        column = np.zeros(sum(sizes.lengths()), np.int64)
        pack_states(column, sizes, rows)
        run = self.graph(sizes) if self.form == "card" else partial(self.forward, sizes)
        output = run(self.backend.upload(x), self.backend.upload(column), self.cache).cpu()
        return output[: len(x) - more_tokens].split(list(map(len, chunks)))

    @torch.inference_mode()
    def verify(self, chunks, states, more_rows=None):
        """Returns each chunk's outputs, and the function that commits a count of tokens for each.

        The tokens are dense, unless `more_rows` is given, which pads the rows and every chunk with NaN.
        """
        rows = [Row(0, [0] * len(x), 0, (), state=state) for x, state in zip(chunks, states, strict=True)]
        count = len(rows)
        if more_rows is None or self.form == "numba":
            x, starts = torch.cat(chunks), list(accumulate(map(len, chunks), initial=0))
        else:
            count += more_rows
            x = torch.full((count * self.query_len, self.spec.hidden_size), nan)
            starts = range(0, len(x), self.query_len)
            for start, chunk in zip(starts, chunks, strict=False):
                x[start : start + len(chunk)] = chunk
        sizes = StateSizes.padded(self.spec, True, count, len(x), self.query_len)
        column = np.zeros(sum(sizes.lengths()), np.int64)
        pack_states(column, sizes, rows, starts)
        run = self.graph(sizes) if self.form == "card" else partial(self.forward, sizes)
        output = run(self.backend.upload(x), self.backend.upload(column), self.rollback.caches[0]).cpu()
        verified = VerifiedRows(Bucket(Phase.DECODE, (count, 1)), count, rows, starts)
        outputs = [output[start : start + len(chunk)] for start, chunk in zip(starts, chunks, strict=False)]
        return outputs, torch.inference_mode()(partial(self.rollback.commit, verified))

    def copy_of_cache(self):
        return [tensor.cpu().clone() for tensor in self.cache]

    def sequence(self, x, chunk_size, decoded):
        """Returns the outputs of one sequence, of which the last `decoded` tokens are decode steps."""
        outputs = []
        for chunk in x[:-decoded].split(chunk_size):
            outputs += self.step(False, [chunk], [RowState(1 if outputs else NULL_BLOCK, 1)])
        for token in x[-decoded:].split(1):
            outputs += self.step(True, [token], [RowState(1, 1)])
        return torch.cat(outputs)


def error(output, expected):
    """Returns the largest error, relative to the largest expected value."""
    return ((output - expected).abs().max() / expected.abs().max()).item()


@FORMS
@pytest.mark.lengthy
def test_a_layer_agrees_at_its_true_width(tmp_path, form):
    reference = reference_layer(QWEN_27B, 5120)
    x = torch.randn(150, 5120)
    found = error(Device(reference, QWEN_27B, tmp_path, form).sequence(x, 77, 3), reference(x[None])[0])
    print(f"error at the true width: {found:.1e}")
    assert found < 2e-5


@FORMS
@pytest.mark.parametrize("spread", [1e-1, 1e-3, 0])
def test_a_long_sequence_with_nearly_equal_keys_agrees(tmp_path, form, spread):
    """Such keys, written at full strength and hardly decaying, make a chunk's system the least stable."""
    spec = DeltaNetSpec("state", 1, 128, num_value_heads=3, value_dim=128, conv_size=4)
    reference = reference_layer(spec, 64)
    x = torch.randn(8192, 64)
    x[:, 0] = 1
    keys = reference.in_proj_qkv.weight[128:256]
    keys *= spread
    keys[:, 0] = torch.randn(128)
    reference.in_proj_b.weight[:, 0] = torch.tensor([8, 8, 0])
    reference.A_log.copy_(torch.tensor([-20, -5, -9]))
    found = error(Device(reference, spec, tmp_path, form).sequence(x, 2047, 8), reference(x[None])[0])
    print(f"error over 8,192 tokens: {found:.1e}")
    assert found < 2e-5


def check_random_steps(device, reference, rng, max_rows, max_length, choose_padding):
    """Runs random steps on 400 blocks, and checks each row's outputs and that other blocks do not change."""
    free = rng.sample(range(1, 401), 400)
    held = {NULL_BLOCK: torch.empty(0, 16)}  # These are the tokens that each block's state has seen.

    for _ in range(12):
        is_decode = len(held) > 1 and rng.random() < 0.4
        live = list(held)[is_decode:]
        chunks, states, written = [], [], {}
        sources = rng.choices(live, k=rng.randint(1, max_rows))
        for source in sources:
            # A row continues in its own block, or starts from a snapshot that other rows may read too.
            is_own = source != NULL_BLOCK and sources.count(source) == 1 and rng.random() < 0.7
            block = source if is_own else free.pop()
            is_repeat = is_decode and rng.random() < 0.3
            lengths = [1, 2, 3, 4, 63, 64, 65, min(128, max_length), rng.randint(1, max_length)]
            length = 1 if is_decode else rng.choice(lengths)
            chunks.append(held[source][-1:] if is_repeat else torch.randn(length, 16))
            count = 0 if is_decode else rng.randint(0, MAX_ROW_SNAPSHOTS)
            ends = [rng.choice([1, length, min(length, 64), rng.randint(1, length)]) for _ in range(count)]
            states.append(RowState(source, block, [Snapshot(end, free.pop()) for end in ends], is_repeat))
            for tokens, target in [(0 if is_repeat else length, block), *states[-1].snapshots]:
                written[target] = torch.cat((held[source], chunks[-1][:tokens]))
        before = device.copy_of_cache()

        outputs = device.step(is_decode, chunks, states, choose_padding(chunks))

        held |= written
        for output, state in zip(outputs, states, strict=True):
            expected = reference(held[state.block][None])[0, -len(output) :]
            torch.testing.assert_close(output, expected, atol=2e-5, rtol=0)
        others = [block for block in range(1, 401) if block not in written]
        for old, new in zip(before, device.cache, strict=True):
            torch.testing.assert_close(new.cpu()[others], old[others], atol=0, rtol=0, equal_nan=True)


@FORMS
@pytest.mark.parametrize("seed", cases(range(12), quick=lambda seed: seed < 6))
def test_any_packing_of_chunks_snapshots_and_repeats_gives_each_sequence_its_own_outputs(
    tmp_path, monkeypatch, form, seed
):
    rng = random.Random(seed)
    monkeypatch.setattr(delta_rule, "MAX_PART_BYTES", rng.choice([1, 5000, 40_000, 2**24]))
    reference = reference_layer(SMALL, 16)

    def choose_padding(chunks):
        return rng.choice([None, (0, 0), (rng.randint(0, 4), rng.randint(0, 150))])

    check_random_steps(Device(reference, SMALL, tmp_path, form, 400), reference, rng, 8, 200, choose_padding)


def steps_on_the_card(folder):
    """Returns the card's counters for random steps in two warm buckets, and the steps' peak memory."""
    delta_rule.MAX_PART_BYTES = 2 * SMALL.num_value_heads * SMALL.value_dim * 4 * SMALL.head_dim
    reference = reference_layer(SMALL, 16)
    device = Device(reference, SMALL, folder, "card", 4000)
    from habana_frameworks.sim import stats

    def to_bucket(chunks):
        return 3 - len(chunks), 210 - sum(map(len, chunks))

    resident = device.backend.memory_in_use()
    with device.backend.watch_peak() as peak:
        for is_decode in (False, True):
            device.step(is_decode, [torch.zeros(1, 16)], [RowState()], (2, 209))
    before = stats.snapshot()
    check_random_steps(device, reference, random.Random(0), 3, 70, to_bucket)
    return (
        stats.since(before),
        (peak.bytes - resident) / device.cache.matrices.nbytes,
        device.backend.fallbacks(),
    )


@pytest.mark.card
@pytest.mark.parametrize("mode", on_card.MODES)
def test_steps_in_several_parts_on_the_card(tmp_path, mode):
    seen, peak_in_caches, fallbacks = on_card.in_a_fork(
        on_card.environment(mode), steps_on_the_card, tmp_path
    )
    assert (seen["compilations"], seen["loose_kernels"], seen["launches"], fallbacks) == (0, 0, 12, 0)
    assert peak_in_caches < 1  # No step copies the cache, so a profile run without blocks sees the true peak.


@FORMS
def test_a_repeated_row_leaves_its_state_exactly_as_it_is(tmp_path, form):
    device = Device(reference_layer(SMALL, 16), SMALL, tmp_path, form)
    x = torch.randn(2, 16)
    (first,) = device.step(False, [x], [RowState(NULL_BLOCK, 1)])
    before = [tensor[1].clone() for tensor in device.cache]
    (again,) = device.step(True, [x[1:]], [RowState(1, 1, is_repeat=True)])
    torch.testing.assert_close(again, first[1:])
    assert all(torch.equal(tensor[1], old) for tensor, old in zip(device.cache, before, strict=True))


@FORMS
@pytest.mark.parametrize("padding", [None, (2, 70)])
@pytest.mark.parametrize("poison", [nan, inf, 1e30])
def test_a_bad_token_fails_only_what_follows_it_in_its_own_sequence(tmp_path, form, poison, padding):
    reference = reference_layer(SMALL, 16)
    device = Device(reference, SMALL, tmp_path, form, blocks=8)
    left, bad, right, more = torch.randn(4, 90, 16)
    bad[20, 3] = poison
    states = [RowState(block=1), RowState(block=2, snapshots=[Snapshot(20, 4)]), RowState(block=3)]

    def assert_continues(output, *parts):
        torch.testing.assert_close(output, reference(torch.cat(parts)[None])[0, -len(output) :])

    outputs = device.step(False, [left, bad, right], states, padding)
    assert_continues(outputs[0], left)
    assert_continues(outputs[1][:20], bad[:20])
    assert not outputs[1][20:].isfinite().any()
    assert_continues(outputs[2], right)

    # The failed state fails its next chunk and its next token. Its neighbours and the snapshot before the bad
    # token are sound, and so is the next owner of its block.
    for is_decode, x in ((False, more), (True, more[:1])):
        states = [RowState(2, 5), RowState(4, 6), RowState(3, 7)]
        failed, hit, neighbour = device.step(is_decode, [x] * 3, states, padding)
        assert not failed.isfinite().any()
        assert_continues(hit, bad[:20], x)
        assert_continues(neighbour, right, x)
    assert_continues(*device.step(False, [more], [RowState(block=5)], padding), more)


def check_every_accepted_count(device, reference, more_rows, poison=None):
    """Verifies rows with every pair of a length and a kept count, beside twins that decode token by token.

    With `poison`, each row's first rejected token is bad.
    """
    query_len = device.query_len
    pairs = [(length, kept) for length in range(1, query_len + 1) for kept in range(1, length + 1)]
    pairs = pairs if len(pairs) <= 15 else pairs[-query_len:]
    blocks = range(1, len(pairs) + 1)
    twins = [block + len(pairs) for block in blocks]
    prompts = [torch.randn(1 + index % 5, 16) for index in blocks]  # Some are shorter than the convolution.
    for prompt, block, twin in zip(prompts, blocks, twins, strict=True):
        device.step(
            False,
            [prompt],
            [RowState(block=block, snapshots=[Snapshot(len(prompt), twin)])],
            (0, 5 - len(prompt)),
        )
    chunks = [torch.randn(length, 16) for length, _ in pairs]
    for chunk, (_, kept) in zip(chunks, pairs, strict=True) if poison else ():
        chunk[kept : kept + 1, 3] = poison
    before = device.copy_of_cache()

    outputs, commit = device.verify(chunks, [RowState(block, block) for block in blocks], more_rows)
    torch.testing.assert_close(device.copy_of_cache(), before, atol=0, rtol=0, equal_nan=True)
    commit([kept for _, kept in pairs])

    for prompt, chunk, output, twin, (length, kept) in zip(
        prompts, chunks, outputs, twins, pairs, strict=True
    ):
        sound = kept if poison else length
        expected = reference(torch.cat((prompt, chunk[:sound]))[None])[0, len(prompt) :]
        torch.testing.assert_close(output[:sound], expected, atol=2e-5, rtol=0)
        assert not output[sound:].isfinite().any()
        for token in chunk[:kept].split(1):
            device.step(True, [token], [RowState(twin, twin)])
    for old, new in zip(before, device.copy_of_cache(), strict=True):
        torch.testing.assert_close(new[list(blocks)], new[twins], atol=1e-5, rtol=0)
        torch.testing.assert_close(new[twins[-1] + 1 :], old[twins[-1] + 1 :], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("form", "more_rows"), [("chunked", None), ("chunked", 2), ("numba", None)])
@pytest.mark.parametrize("query_len", [2, 4, 5, 17])
def test_a_state_after_any_accepted_count_is_that_of_plain_decoding(
    tmp_path, monkeypatch, form, more_rows, query_len
):
    monkeypatch.setattr(delta_rule, "MAX_PART_BYTES", 10_000)  # A part has four rows.
    reference = reference_layer(SMALL, 16)
    check_every_accepted_count(Device(reference, SMALL, tmp_path, form, 40, query_len), reference, more_rows)


@FORMS
@pytest.mark.parametrize("poison", [nan, inf, 1e30])
def test_a_bad_rejected_draft_reaches_neither_the_kept_tokens_nor_the_state(tmp_path, form, poison):
    reference = reference_layer(SMALL, 16)
    check_every_accepted_count(Device(reference, SMALL, tmp_path, form, 40), reference, 1, poison)


@FORMS
def test_a_bad_token_that_is_kept_fails_its_state(tmp_path, form):
    device = Device(reference_layer(SMALL, 16), SMALL, tmp_path, form)
    x = torch.randn(3, 16)
    device.step(False, [x], [RowState(block=1)])
    x[1, 3] = nan
    _, commit = device.verify([x], [RowState(1, 1)])
    commit([2])
    assert not device.step(True, [x[:1]], [RowState(1, 1)])[0].isfinite().any()


@FORMS
@pytest.mark.lengthy
def test_drafts_agree_at_the_true_width_and_a_repeated_row_follows_them(tmp_path, form):
    reference = reference_layer(QWEN_27B, 64)
    device = Device(reference, QWEN_27B, tmp_path, form)
    x = torch.randn(30, 64)
    outputs = list(device.step(False, [x[:5]], [RowState(block=1)]))
    for start, kept in zip(accumulate([5, 1, 4, 2]), [1, 4, 2, 3], strict=True):
        drafts = torch.cat((x[start : start + kept], torch.randn(4 - kept, 64)))
        (output,), commit = device.verify([drafts], [RowState(1, 1)])
        commit([kept])
        (repeated,) = device.step(True, [drafts[kept - 1 : kept]], [RowState(1, 1, is_repeat=True)])
        assert error(repeated, output[kept - 1 : kept]) < 2e-5
        outputs.append(output[:kept])
    outputs += device.step(False, [x[15:]], [RowState(1, 1)])
    assert error(torch.cat(outputs), reference(x[None])[0]) < 2e-5


def drafts_on_the_card(folder):
    """Returns the card's counters for verify steps in a warm bucket, and the steps' peak memory."""
    delta_rule.MAX_PART_BYTES = 10_000
    reference = reference_layer(SMALL, 16)
    device = Device(reference, SMALL, folder, "card", 4000, query_len=3)
    from habana_frameworks.sim import stats

    resident = device.backend.memory_in_use()
    with device.backend.watch_peak() as peak:
        device.verify([torch.zeros(1, 16)], [RowState()], 7)[1]([1])
    check_every_accepted_count(device, reference, 2)
    before = stats.snapshot()
    check_every_accepted_count(device, reference, 2, nan)
    return (
        stats.since(before),
        (peak.bytes - resident) / device.cache.matrices.nbytes,
        device.backend.fallbacks(),
    )


@pytest.mark.card
@pytest.mark.parametrize("mode", on_card.MODES)
def test_drafts_in_several_parts_on_the_card(tmp_path, mode):
    seen, peak_in_caches, fallbacks = on_card.in_a_fork(
        on_card.environment(mode), drafts_on_the_card, tmp_path
    )
    assert (seen["compilations"], seen["loose_kernels"], fallbacks) == (0, 0, 0)
    assert peak_in_caches < 1
