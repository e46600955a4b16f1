import huggingface_hub
import pytest
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.utils import httpx
from safetensors import safe_open

from bctd_nb import create_model, load_model
from bctd_nb.errors import InputError
from bctd_nb.models.checkpoints import save_model
from bctd_nb.models.encoders.dinov2 import DINOV2, DINOv2
from bctd_nb.models.encoders.mobilesam import MobileSAM
from bctd_nb.models.encoders.sam_vit import SamViT
from bctd_nb.models.layers import resize


def cached_weights(repository):
    path = try_to_load_from_cache(repository, "model.safetensors")
    if not isinstance(path, str):
        pytest.skip(f"{repository} has not been downloaded")
    return path


@pytest.mark.filterwarnings("ignore")
def test_mobilesam_matches_its_authors_class_on_random_weights():
    from mobile_sam import sam_model_registry

    torch.manual_seed(0)
    whole = sam_model_registry["vit_t"]().requires_grad_(False)
    for name, tensor in whole.image_encoder.state_dict().items():
        if "running_var" in name:
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor += 0.03 * torch.randn_like(tensor)
    whole.eval()  # it caches the attention biases, so it comes last
    torch.save(whole.state_dict(), "mobile_sam.pt")

    model = create_model("bctdnet", pretrained=True, sam_weights="mobile_sam.pt", width=16)
    image = torch.randn(1, 3, 1024, 1024)
    ours = whole.image_encoder.neck(model.encoder.sam(image)[-1])
    torch.testing.assert_close(ours, whole.image_encoder(image), atol=1e-4, rtol=0)
    assert model.encoder_title == "MobileSAM"


@pytest.mark.parametrize("sam", ["mobilesam", "sam_vit_b", "dinov2"])
def test_missing_weights_say_where_to_get_them(sam, monkeypatch):
    def offline(*_):
        raise FileNotFoundError

    monkeypatch.setattr("bctd_nb.models.encoders.frozen.hf_hub_download", offline)
    with pytest.raises(InputError, match=r"https://huggingface\.co/.*sam_weights"):
        create_model("bctdnet", pretrained=True, sam=sam, sam_blocks=1)


@pytest.fixture
def hub_that_drops(tmp_path, monkeypatch):
    """A hub in this process that describes every file, and then stops sending it halfway."""

    def half_a_file():
        yield bytes(500)
        raise httpx.RemoteProtocolError("peer closed connection without sending complete message body")

    def answer(request):
        headers = {"X-Repo-Commit": "0" * 40, "ETag": '"abc"', "Content-Length": "1000"}
        return httpx.Response(
            200, headers=headers, content=b"" if request.method == "HEAD" else half_a_file()
        )

    with httpx.Client(transport=httpx.MockTransport(answer)) as client:
        monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", client)
        monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT_FACTORY", lambda: client)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between its retries
        yield


DOWNLOADS = [
    ("bctdnet", {}),
    ("bctdnet", {"sam": "sam_vit_b", "sam_blocks": 1}),
    ("bctdnet", {"sam": "dinov2", "sam_blocks": 1}),
    ("bctdnet", {"backbone": "test_vit"}),
    ("sam_cd", {}),
    ("unet", {}),
    ("bctdnet_s", {}),
    ("swinsunet", {}),
]


@pytest.mark.parametrize(("name", "arguments"), DOWNLOADS, ids=str)
def test_a_download_that_drops_halfway_is_explained(name, arguments, hub_that_drops):
    with pytest.raises(InputError, match=r"could not be downloaded \(RemoteProtocolError.*huggingface\.co"):
        create_model(name, pretrained=True, **arguments)


def test_a_backbone_without_published_weights_says_so():
    with pytest.raises(InputError, match=r"No pretrained weights exist.*pretrained=False"):
        create_model("unet", pretrained=True, backbone="resnet50t")


@pytest.mark.parametrize(
    "content", [{"other.weight": torch.ones(1)}, {"code": print}, [1, 2]], ids=["keys", "code", "list"]
)
@pytest.mark.parametrize("encoder", [MobileSAM, DINOv2])
def test_other_files_are_not_taken_for_weights(encoder, content):
    torch.save(content, "wrong.pt")
    with pytest.raises(InputError, match=r"wrong\.pt"):
        encoder(3, pretrained=True, weights="wrong.pt")


def test_released_sam_weights_load():
    path = cached_weights("facebook/sam-vit-base")
    encoder = SamViT(3, pretrained=True, weights=path, blocks=3)
    with safe_open(path, "pt") as file:
        expected = file.get_tensor("vision_encoder.layers.2.mlp.lin2.weight")
    assert torch.equal(encoder.trunk.blocks[2].mlp.fc2.weight, expected)
    assert encoder(torch.randn(1, 3, 80, 272))[-1].shape == (1, 768, 5, 17)


@pytest.mark.parametrize(("blocks", "taps"), [(12, [2, 5, 8, 11]), (6, [1, 2, 4, 5])])
def test_released_dinov2_weights_give_timm_s_features(blocks, taps):
    path = cached_weights(f"timm/{DINOV2}")
    model = create_model("bctdnet", pretrained=True, sam="dinov2", sam_weights=path, sam_blocks=blocks)
    reference = timm.create_model(DINOV2, checkpoint_path=path, dynamic_img_size=True).eval()
    image = torch.randn(1, 3, 64, 96)
    expected = reference.forward_intermediates(resize(image, (112, 168)), taps, norm=True)[1]
    torch.testing.assert_close(model.encoder.sam(image), expected)
    assert model.encoder_title == f"DINOv2-S, {blocks} of 12 blocks"


def test_dinov2_is_frozen_and_takes_any_size():
    model = create_model("bctdnet", sam="dinov2", sam_blocks=2, width=16).train()
    encoder = model.encoder.sam
    maps = encoder(torch.rand(1, 3, 45, 70, requires_grad=True))
    assert [features.shape for features in maps] == [(1, 384, 6, 9)] * 4
    assert not encoder.training and not any(features.requires_grad for features in maps)
    assert model.encoder_title == "random ViT-S/14, 2 of 12 blocks"


BACKBONES = [
    "resnet10t",  # a pyramid
    "test_vit",  # one stride
    "eva02_tiny_patch14_224",  # a stride that is no power of two
    "swin_tiny_patch4_window7_224",  # one size of image, and channels last
    "efficientvit_m0",  # strides from 16 on
]


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("name", ["bctdnet", "unet"])
def test_any_kind_of_timm_network_is_a_backbone(name, backbone, tmp_path):
    model = create_model(name, in_channels=4, backbone=backbone, width=8)
    dates = torch.rand(2, 1, 4, 70, 45)
    change = model(*dates).change
    assert change.shape[2:] == (70, 45)

    change.sum().backward()
    (trunk,) = [module for module in model.modules() if getattr(module, "is_backbone", False)]
    learns = any(parameter.grad is not None for parameter in trunk.parameters())
    assert learns == (name == "unet")
    assert model.encoder_title == (f"{backbone}, from scratch" if name == "unet" else f"random {backbone}")

    save_model(model, tmp_path / "model.safetensors")
    assert torch.equal(load_model(tmp_path / "model.safetensors")(*dates).change, model.eval()(*dates).change)
