from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from bctd_nb import create_model, list_models, load_model
from bctd_nb.data.pairs import reverse
from bctd_nb.data.sampling.crops import collate
from bctd_nb.data.town import make_town
from bctd_nb.errors import InputError
from bctd_nb.inference.folding import fold_normalisation
from bctd_nb.models.base import change_probabilities, decide
from bctd_nb.models.checkpoints import save_model
from bctd_nb.models.cost import count_macs
from bctd_nb.models.registry import model_entry
from bctd_nb.settings import load_settings
from bctd_nb.training.metrics import count_pixels, ratios
from bctd_nb.training.objectives import objective
from bctd_nb.training.recipe import Recipe

ABLATIONS = [{"encoder": "cnn"}, {"encoder": "sam"}, {"fusion": "addition"}, {"fusion": "concatenation"}]
ABLATIONS += [{"head": "plain"}, {"head": "branches"}, {"extraction_supervision": False}, {"window": 4}]
ABLATIONS += [{"halved_stride": True}, {"sam": "sam_vit_b", "sam_blocks": 1}]


def narrow(name, **arguments):
    torch.manual_seed(0)
    return create_model(name, **load_settings().profile("smoke").arguments(name) | arguments)


def shaken(model):
    """Some layers start at zero, which would hide a missing connection."""
    for parameter in model.parameters():
        if parameter.requires_grad and not parameter.any():
            torch.nn.init.uniform_(parameter, 0.1, 0.3)
    return model


@pytest.mark.parametrize(("bands", "task"), [(3, "type"), (12, "binary")])
@pytest.mark.parametrize("name", list_models())
def test_every_network(name, bands, task):
    model, dates = shaken(narrow(name, in_channels=bands, task=task)), torch.rand(2, 3, bands, 45, 37)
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
    trainable = {key: value for key, value in model.named_parameters() if value.requires_grad}
    assert [
        key for key, value in trainable.items() if value.grad is None or not value.grad.isfinite().all()
    ] == []
    # A narrowed gate has a single hidden unit, which its ReLU may switch off.
    kernels = {
        key: value
        for key, value in trainable.items()
        if value.ndim > 1 and not {"mix", "se"} & {*key.split(".")}
    }
    assert [key for key, value in kernels.items() if not value.grad.any()] == []

    save_model(model, Path("model.safetensors"))
    with torch.no_grad():
        forwards, backwards = model.eval()(*dates).change, model(*dates.flip(0)).change
        assert torch.equal(load_model("model.safetensors")(*dates).change, forwards)
        torch.testing.assert_close(fold_normalisation(model)(*dates).change, forwards, atol=1e-3, rtol=1e-3)
    if task == "type":
        assert torch.allclose(forwards, backwards, atol=1e-6) == model_entry(name).order_blind


@pytest.mark.parametrize(
    ("name", "arguments"),
    [(name, {}) for name in list_models()] + [("bctdnet", own) for own in ABLATIONS],
    ids=str,
)
def test_overfits_one_batch(name, arguments):
    crop = make_town(1, 220).pair.window(8, 140, 64, 64)
    batch, task = collate([crop, reverse(crop)]), "binary" if model_entry(name).order_blind else "type"
    batch = batch._replace(change=batch.change.clamp(max=1)) if task == "binary" else batch
    model = narrow(name, task=task, **arguments).to(memory_format=torch.channels_last)
    optimizer = Recipe(learning_rate=1e-2).optimizer(model)
    for _ in range(200):
        output = model(*batch.images)
        labels = decide(change_probabilities(output.change)).numpy()
        if np.min(ratios(count_pixels(labels, batch.change.numpy(), 1 + (task == "type")))[:, 1]) > 90:
            return
        optimizer.zero_grad()
        objective("original", name)(output, batch).backward()
        optimizer.step()
    pytest.fail("F1 stayed below 90 on the batch that it was training on")


MACS = {"changeformer": 138.73, "tfi_gr": 9.70, "dtcdscn": 15.15, "siam_diff": 161.99, "siam_conc": 186.15}
MACS |= {"siam_conc_diff": 210.31, "snunet": 46.60, "swinsunet": 12.36, "seifnet": 8.24, "dminet": 17.17}


@pytest.mark.parametrize("name", MACS)
def test_cost_is_the_original_s(name):
    macs = count_macs(partial(create_model, name, task="binary"), side=224 if name == "swinsunet" else 256)
    assert macs / 1e9 == pytest.approx(MACS[name], rel=0.03)


def test_frozen_branch_stays_frozen():
    model = narrow("bctdnet").train()
    start = {key: value.clone() for key, value in model.encoder.sam.state_dict().items()}
    model(*torch.rand(2, 2, 3, 64, 64)).change.sum().backward()
    Recipe().optimizer(model).step()
    assert all(torch.equal(value, start[key]) for key, value in model.encoder.sam.state_dict().items())


@pytest.mark.parametrize("width", [0, -8, 2.5, "wide", None])
def test_a_bad_width_is_named(width):
    with pytest.raises(InputError, match="width"):
        create_model("snunet", width=width)
