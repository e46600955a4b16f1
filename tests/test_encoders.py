import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open

from bctd_nb import create_model
from bctd_nb.errors import InputError
from bctd_nb.models.encoders.mobilesam import MobileSAM
from bctd_nb.models.encoders.sam_vit import SamViT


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
    torch.save(
        whole.eval().state_dict(), "mobile_sam.pt"
    )  # `eval` caches the attention biases, so it comes last

    ours, image = MobileSAM(3, pretrained=True, weights="mobile_sam.pt"), torch.randn(1, 3, 1024, 1024)
    ours.trunk.stages_3.downsample.conv2.conv.stride = (1, 1)  # the one difference
    torch.testing.assert_close(
        whole.image_encoder.neck(ours(image)[-1]), whole.image_encoder(image), atol=1e-4, rtol=0
    )
    assert ours.title == "MobileSAM"


@pytest.mark.parametrize("sam", ["mobilesam", "sam_vit_b"])
def test_missing_weights_say_where_to_get_them(sam, monkeypatch):
    def offline(*_):
        raise FileNotFoundError

    monkeypatch.setattr("bctd_nb.models.encoders.frozen.hf_hub_download", offline)
    with pytest.raises(InputError, match=r"https://huggingface\.co/.*sam_weights"):
        create_model("bctdnet", pretrained=True, sam=sam, sam_blocks=1)


@pytest.mark.parametrize(
    "content", [{"other.weight": torch.ones(1)}, {"code": print}, [1, 2]], ids=["keys", "code", "list"]
)
def test_other_files_are_not_taken_for_mobilesam(content):
    torch.save(content, "wrong.pt")
    with pytest.raises(InputError, match=r"wrong\.pt"):
        MobileSAM(3, pretrained=True, weights="wrong.pt")


def test_released_sam_weights_load():
    path = try_to_load_from_cache("facebook/sam-vit-base", "model.safetensors")
    if not isinstance(path, str):
        pytest.skip("facebook/sam-vit-base has not been downloaded")
    encoder = SamViT(3, pretrained=True, weights=path, blocks=3)
    with safe_open(path, "pt") as file:
        assert torch.equal(
            encoder.trunk.blocks[2].mlp.fc2.weight, file.get_tensor("vision_encoder.layers.2.mlp.lin2.weight")
        )
    assert encoder(torch.randn(1, 3, 80, 272))[-1].shape == (1, 768, 5, 17)
