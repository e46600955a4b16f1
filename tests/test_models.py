import json
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import cloudpickle
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from bctd_nb import (
    create_model,
    list_models,
    load_model,
    open_dataset,
    register_encoder,
    register_fusion,
    register_head,
    register_loss,
    register_model,
)
from bctd_nb.data.sampling.crops import Batch
from bctd_nb.errors import InputError
from bctd_nb.experiments.figures import architectures
from bctd_nb.experiments.figures.examples import learn_one_pair
from bctd_nb.experiments.specs import RunSpec
from bctd_nb.inference.folding import fold_normalisation
from bctd_nb.models.base import change_probabilities
from bctd_nb.models.baselines.gates import ChannelGate, SpatialGate
from bctd_nb.models.baselines.msf_net import DualContext, MultiscaleFusion, SelectiveKernel
from bctd_nb.models.bctdnet.network import BCTDNet
from bctd_nb.models.checkpoints import save_model
from bctd_nb.models.cost import count_macs, count_parameters
from bctd_nb.models.registry import built_from, model_entry, needs_this_process, snapshot_registrations
from bctd_nb.settings import load_settings
from bctd_nb.training.fit import Execution, fit
from bctd_nb.training.losses import dice
from bctd_nb.training.objectives import objective
from bctd_nb.training.recipe import Recipe, make_optimizer

NETWORKS = [name for name in list_models() if name != "bctdnet_large"]  # that one is BCTDNet with arguments
ABLATIONS = [
    {"encoder": "cnn"},
    {"encoder": "sam"},
    {"fusion": "addition"},
    {"fusion": "concatenation"},
    {"head": "plain"},
    {"head": "branches"},
    {"extraction_supervision": False},
    {"window": 4},
    {"halved_stride": True},
    {"sam": "sam_vit_b", "sam_blocks": 1},
    {"sam": "dinov2", "sam_blocks": 1},
]
VARIANTS = [(name, {}) for name in NETWORKS] + [("bctdnet", own) for own in ABLATIONS]


@pytest.fixture(autouse=True)
def own_registrations(request):
    request.addfinalizer(snapshot_registrations().restore)


def narrow(name, **arguments):
    torch.manual_seed(0)
    return create_model(name, **load_settings().profile("smoke").models.get(name, {}) | arguments)


def shaken(model):
    """Some layers start at zero, which would hide a missing connection."""
    for parameter in model.parameters():
        if parameter.requires_grad and not parameter.any():
            nn.init.uniform_(parameter, 0.1, 0.3)
    return model


@pytest.mark.parametrize(("bands", "task"), [(3, "type"), (12, "binary")])
@pytest.mark.parametrize("name", NETWORKS)
def test_every_network(name, bands, task):
    model = shaken(narrow(name, in_channels=bands, task=task))
    dates = torch.rand(2, 3, bands, 45, 37)
    output = model(*dates)
    maps = [
        output.change,
        *output.auxiliary,
        *output.latents,
        output.buildings_before,
        output.buildings_either,
    ]
    maps = [logits for logits in maps if logits is not None]
    assert {logits.shape[-2:] for logits in maps} == {(45, 37)}
    assert output.change.shape[1] in ((2,) if task == "binary" else (3, 4))

    sum((logits * torch.randn_like(logits)).sum() for logits in maps).backward()
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad is not None and parameter.grad.isfinite().all(), key
            # A narrowed gate has a single hidden unit, which its ReLU may switch off.
            in_gate = {"mix", "se"} & set(key.split("."))
            assert parameter.grad.any() or parameter.ndim == 1 or in_gate, key

    save_model(model, Path("model.safetensors"))
    with torch.no_grad():
        forwards = model.eval()(*dates).change
        backwards = model(*dates.flip(0)).change
        assert torch.equal(load_model("model.safetensors")(*dates).change, forwards)
        torch.testing.assert_close(fold_normalisation(model)(*dates).change, forwards, atol=1e-3, rtol=1e-3)
    if task == "type":
        assert torch.allclose(forwards, backwards, atol=1e-6) == model_entry(name).order_blind


@pytest.mark.parametrize(("name", "arguments"), VARIANTS, ids=str)
def test_overfits_one_batch(name, arguments):
    task = "binary" if model_entry(name).order_blind else "type"
    assert learn_one_pair(narrow(name, task=task, **arguments), model_entry(name).loss, task).f1 > 90


@pytest.mark.parametrize("side", [16, 64])
@pytest.mark.parametrize(("name", "arguments"), [*VARIANTS, ("msf_net", {"reduced": True})], ids=str)
def test_trains_on_one_sample_per_device(name, arguments, side):
    model = narrow(name, **arguments).train()
    images = torch.randint(256, (2, 1, 3, side, side), dtype=torch.uint8)
    batch = Batch(*images, *torch.randint(2, (3, 1, side, side), dtype=torch.uint8))
    loss = objective("original", name)(model(*batch.images), batch)
    loss.backward()
    assert loss.isfinite()
    assert all(buffer.isfinite().all() for buffer in model.buffers())


MACS = {
    "changeformer": 138.73,
    "tfi_gr": 9.70,
    "dtcdscn": 15.15,
    "siam_diff": 161.99,
    "siam_conc": 186.15,
    "siam_conc_diff": 210.31,
    "snunet": 46.60,
    "swinsunet": 12.36,
    "seifnet": 8.24,
    "dminet": 17.17,
}


@pytest.mark.parametrize("name", MACS)
def test_cost_is_the_original_s(name):
    macs = count_macs(partial(create_model, name, task="binary"), side=224 if name == "swinsunet" else 256)
    assert macs / 1e9 == pytest.approx(MACS[name], rel=0.03)


def test_the_large_preset_is_near_the_printed_size():
    assert count_parameters(partial(create_model, "bctdnet_large")) == pytest.approx(118.14e6, rel=0.02)
    assert objective("original", "bctdnet_large") is objective("original", "bctdnet")


def test_frozen_branch_stays_frozen():
    model = narrow("bctdnet").train()
    start = {key: value.clone() for key, value in model.encoder.sam.state_dict().items()}
    model(*torch.rand(2, 2, 3, 64, 64)).change.sum().backward()
    make_optimizer(model, Recipe()).step()
    assert all(torch.equal(value, start[key]) for key, value in model.encoder.sam.state_dict().items())


# ---- readings of the papers ----


def test_mobilesam_stays_at_stride_16_and_the_adapter_pools():
    encoder = narrow("bctdnet").encoder
    images = torch.rand(2, 3, 64, 64)
    assert [tap.shape[-1] for tap in encoder.sam(images)] == [16, 8, 4, 4]
    assert [features.shape[-1] for features in encoder(images)] == [16, 8, 4, 2]


@pytest.mark.parametrize("sam", ["mobilesam", "sam_vit_b", "dinov2"])
def test_sam_size_enlarges_only_what_sam_sees(sam):
    model = narrow("bctdnet", sam=sam, sam_blocks=1, sam_size=128)
    seen = {}
    for branch in ("sam", "cnn"):
        module = model.encoder.get_submodule(branch)
        module.register_forward_pre_hook(
            lambda _, inputs, branch=branch: seen.update({branch: inputs[0].shape})
        )
    assert model(*torch.rand(2, 1, 3, 64, 96)).change.shape[2:] == (64, 96)
    assert seen == {"sam": (2, 3, 128, 128), "cnn": (2, 3, 64, 96)}


@pytest.mark.parametrize("head", ["plain", "branches", "aas"])
def test_every_head_starts_from_the_same_odds_of_change(head):
    model = narrow("bctdnet", encoder="cnn", head=head).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.zero_()  # so that only the biases speak
    probabilities = change_probabilities(model(*torch.rand(2, 1, 3, 64, 64)).change)
    torch.testing.assert_close(probabilities, torch.full((1, 2, 64, 64), 0.046), atol=0.002, rtol=0)


def test_msf_net_has_every_part_that_the_study_names():
    def parts(module):
        return {type(one) for one in module.modules()}

    model = narrow("msf_net")
    assert all({SelectiveKernel, ChannelGate} <= parts(level) for level in model.encoder.units)
    assert all({SelectiveKernel, ChannelGate, SpatialGate} <= parts(step) for step in model.steps)
    assert {DualContext, MultiscaleFusion} <= parts(model)
    assert len(model(*torch.rand(2, 1, 3, 32, 32)).auxiliary) == 4


@pytest.mark.parametrize(
    ("name", "argument", "then"),
    [
        ("msf_net", "reduced", True),
        ("bctdnet", "sam_last_stride", 2),
        ("sam_cd", "sam_last_stride", 2),
        ("mine", "sam_last_stride", 2),
    ],
)
def test_a_checkpoint_from_before_an_argument_keeps_its_meaning(name, argument, then):
    register_model("mine", partial(BCTDNet, window=4, width=16))
    model = narrow(name, **{argument: then}).eval()
    arguments = {key: value for key, value in built_from(model).arguments.items() if key != argument}
    card = {"format_version": 1, "name": name, "arguments": arguments}
    save_file(model.state_dict(), "old.safetensors", {"bctd_nb": json.dumps(card)})
    dates = torch.rand(2, 1, 3, 64, 64)
    assert torch.equal(load_model("old.safetensors")(*dates).change, model(*dates).change)


# ---- arguments ----

WIDE = [name for name in list_models() if name not in ("seifnet", "bctdnet_s")]  # those with a width
MISTAKES = [
    *((name, "width", 2) for name in WIDE),
    *(("snunet", "width", width) for width in (0, -8, 2.5, "wide", None, True, 10**6)),
    ("swinsunet", "width", 16),
    ("changeformer", "width", 6),
    ("unet", "zoom", 0),
    ("unet", "zoom", "nan"),
    ("unet", "stages", 0),
    ("unet", "stages", 5),
    ("unet", "backbone", "resnet81"),
    ("unet", "backbone", "resnet18.no_such_weights"),
    ("bctdnet_s", "zoom", 0),
    ("bctdnet", "backbone", "convnext"),
    ("bctdnet", "sam_blocks", 0),
    ("bctdnet", "sam_blocks", 13),
    ("bctdnet", "sam_blocks", True),
    ("bctdnet", "window", 0),
    ("bctdnet", "sam_size", 16),
    ("bctdnet", "sam_size", 500),
    ("bctdnet", "sam_last_stride", 3),
    ("bctdnet", "encoder", "dinov2"),
    ("bctdnet", "encoder", "neither"),
    ("bctdnet", "fusion", "gated"),
    ("bctdnet", "head", "mine"),
    ("bctdnet_large", "fusion", "gated"),
    ("sam_cd", "sam_blocks", 13),
    ("msf_net", "reduced", "perhaps"),
]


@pytest.mark.parametrize(("name", "argument", "value"), MISTAKES, ids=str)
def test_a_bad_argument_is_named_before_any_training(name, argument, value):
    with pytest.raises(InputError, match=argument):
        RunSpec("synthetic", name, {argument: value})
    with pytest.raises(InputError, match=argument):
        create_model(name, **{argument: value})


@pytest.mark.parametrize("name", [name for name in WIDE if name not in ("bctdnet_large", "swinsunet")])
def test_the_narrowest_width_and_an_odd_one_run(name):
    for width in (4, 12 if name == "changeformer" else 7):
        model = create_model(name, width=width).eval()
        assert model(*torch.rand(2, 1, 3, 32, 32)).change.isfinite().all()


# ---- parts of your own ----


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Conv2d(2 * width, width, 1)

    def forward(self, sam, cnn):
        return torch.lerp(cnn, sam, self.gate(torch.cat([sam, cnn], 1)).sigmoid())


class Subtracting(nn.Conv2d):
    def forward(self, either, before, after):
        return super().forward(after - before)


class Pooled(nn.BatchNorm2d):
    def forward(self, images):
        return [
            functional.avg_pool2d(super(Pooled, self).forward(images), stride) for stride in (2, 8, 8, 16)
        ]


OWN_PARTS = {"fusion": "gated", "head": "subtracting", "sam": "pooled"}


def register_parts(revision=1):
    register_fusion("gated", Gated, revision)
    register_head("subtracting", lambda width: Subtracting(width, 2, 1), revision)
    register_encoder("pooled", lambda in_channels, pretrained: Pooled(in_channels), revision)
    register_loss("dice_only", lambda output, batch: dice(output.change, batch.change), revision)


def test_registered_parts_train_and_load():
    register_parts()
    model = narrow("bctdnet", **OWN_PARTS)
    start = model.encoder.fusions[0].gate.weight.clone()
    recipe = Recipe(loss="dice_only", epochs=1, steps=2, crop=64)
    fit(
        model,
        open_dataset("synthetic", cache=Path("packed")),
        recipe,
        Path("run"),
        0,
        Execution(progress=False),
    )
    assert not torch.equal(model.encoder.fusions[0].gate.weight, start)
    assert not model.encoder.sam.trunk.running_mean.any()

    save_model(model, Path("model.safetensors"))
    dates = torch.rand(2, 1, 3, 64, 64)
    torch.testing.assert_close(load_model("model.safetensors")(*dates).change, model(*dates).change)
    assert create_model("sam_cd", sam="pooled", width=8)(*dates).change.shape == (1, 3, 64, 64)


@pytest.mark.parametrize("argument", OWN_PARTS)
def test_a_revised_part_trains_afresh_and_nothing_else_does(argument):
    identities = []
    for revision in (1, 1, 2):
        register_parts(revision)
        own = RunSpec("synthetic", "bctdnet", {argument: OWN_PARTS[argument]})
        identities.append((own.identity, RunSpec("synthetic", "bctdnet").identity))
    first, again, revised = identities
    assert first == again
    assert revised[0] != first[0] and revised[1] == first[1]


def test_a_revised_loss_changes_the_revision():
    register_parts(revision=2)
    entry = model_entry("unet")
    assert entry.revision_of({}, "dice_only") != entry.revision_of({}, "cross_entropy")


def test_mistaken_registrations_are_refused():
    with pytest.raises(InputError, match="built in"):
        register_fusion("iam", Gated)
    with pytest.raises(InputError, match="built in"):
        register_loss("cross_entropy", dice)
    with pytest.raises(InputError, match="class or a function"):
        register_fusion("gated", Gated(16))
    with pytest.raises(InputError, match="revision"):
        register_fusion("gated", Gated, revision=0)
    with pytest.raises(InputError, match="Did you mean 'revision'"):
        register_model("mine", BCTDNet, revison=2)
    register_encoder("one_map", lambda in_channels, pretrained: nn.Identity())
    with pytest.raises(InputError, match="four maps"):
        narrow("bctdnet", sam="one_map")
    register_head("three", lambda width: Subtracting(width, 3, 1))
    with pytest.raises(InputError, match="3 channels"):
        narrow("bctdnet", head="three")(*torch.rand(2, 1, 3, 64, 64))


@pytest.mark.parametrize("build", [BCTDNet, partial(BCTDNet, window=4), type("Mine", (BCTDNet,), {})])
def test_a_variant_inherits_its_parent_s_loss_and_parts(build):
    register_model("mine", build)
    assert objective("original", "mine") is objective("original", "bctdnet")
    with pytest.raises(InputError, match="Unknown fusion"):
        RunSpec("synthetic", "mine", {"fusion": "gated"})


def test_what_a_new_process_would_not_know():
    register_parts()
    register_model("mine", partial(BCTDNet, window=4))  # importable, but nothing would register it there
    assert needs_this_process("mine", {})
    assert all(needs_this_process("bctdnet", {argument: name}) for argument, name in OWN_PARTS.items())
    assert needs_this_process("unet", {}, loss="dice_only")
    assert not needs_this_process("bctdnet", {"fusion": "addition"}, loss="cross_entropy")


def test_plugins_are_imported_before_a_name_is_refused(tmp_path, monkeypatch, request):
    plugin = """
        from functools import partial
        from bctd_nb import register_fusion, register_model
        from bctd_nb.models.bctdnet.fusion import Concatenation
        from bctd_nb.models.bctdnet.network import BCTDNet

        register_fusion("plugged", Concatenation)
        register_model("plugged_net", partial(BCTDNet, fusion="plugged"))
    """
    Path("my_parts.py").write_text(textwrap.dedent(plugin))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("BCTD_PLUGINS", "my_parts")
    request.addfinalizer(lambda: sys.modules.pop("my_parts"))
    RunSpec("synthetic", "bctdnet", {"fusion": "plugged"})
    assert not needs_this_process("bctdnet", {"fusion": "plugged"})
    assert not needs_this_process("plugged_net", {})

    monkeypatch.setenv("BCTD_PLUGINS", "my_parts.absent")
    with pytest.raises(InputError, match=r"BCTD_PLUGINS names my_parts\.absent"):
        RunSpec("synthetic", "bctdnet", {"fusion": "other"})


def test_a_snapshot_carries_registrations_to_another_process():
    class Larger(nn.Module):  # no other process could import it
        def forward(self, sam, cnn):
            return torch.maximum(sam, cnn)

    register_fusion("larger", lambda width: Larger())
    register_loss("seven", lambda output, batch: 7)
    Path("snapshot").write_bytes(cloudpickle.dumps(snapshot_registrations()))
    script = """
        import pathlib, pickle
        from bctd_nb import create_model
        from bctd_nb.training.objectives import objective

        pickle.loads(pathlib.Path("snapshot").read_bytes()).restore()
        print(create_model("bctdnet", fusion="larger").encoder.fusions[0], objective("seven", "unet")(0, 0))
    """
    assert (
        subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True) == "Larger() 7\n"
    )


# ---- diagrams ----

MEASURED = {"width": 64, "sam": "sam_vit_b", "sam_blocks": 4}
DIAGRAMS = [
    ("bctdnet", MEASURED, "SAM ViT-B, 4 of 12 blocks"),
    ("bctdnet", MEASURED | {"pretrained": False}, "random ViT-B, 4 of 12 blocks"),
    ("bctdnet", {"sam": "dinov2", "head": "branches"}, "DINOv2-S, 12 of 12 blocks"),
    ("bctdnet", {"sam_size": 512}, "map 4\n320 × 32²"),
    ("bctdnet", {"encoder": "cnn", "head": "plain"}, "change\n3 × 256²"),
    ("bctdnet", {"encoder": "sam", "backbone": "resnet18"}, "resnet18"),
    ("bctdnet", {"fusion": "concatenation", "width": "16"}, "concatenation\n16 × 64²"),
    ("bctdnet", OWN_PARTS, "gated\n128 × 64²"),
    ("attention", MEASURED, "Q (2)\n1024 × 64"),
    ("attention", {"window": 4}, "softmax(Q Kᵀ / √d)\n16 × 16"),
    ("msf", {"width": 16}, "selective kernel,\nchannel gate\n16 × 256²"),
    ("msf", {"reduced": True}, "convolutions,\nchannel gate\n32 × 256²"),
    ("nested", {"width": 16}, "X(0, 4)\n16 × 256²"),
    ("snunet", {"width": 16}, "gate G₂(Y)\n64 × 1²"),
    ("nestnet", {"width": 16}, "decoder\n128 × 32²"),
]


@pytest.mark.filterwarnings("error:In the diagram")  # boxes that overlap, or an arrow through one
@pytest.mark.parametrize(("figure", "arguments", "text"), DIAGRAMS, ids=str)
def test_a_diagram_shows_the_configuration_that_it_is_given(figure, arguments, text):
    register_parts()
    plate = getattr(architectures, f"{figure}_figure")("A title", arguments)
    texts = [one.get_text() for one in plate.figure.axes[0].texts]
    assert text in texts and "A title" not in texts
