import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from bench import workload
from ganforge import UserError
from ganforge.nets.convnext import ConvNeXt
from ganforge.nets.critic import Critic, Resize
from ganforge.nets.pretrained import pretrained


def published(weights, images):
    """ConvNeXt as its paper has it, on [N, 3, H, W] from 0 to 1."""

    def conv(name, x, **how):
        return F.conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], **how)

    def norm(name, x):
        affine = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return F.layer_norm(x.movedim(1, 3), x.shape[1:2], *affine, 1e-6).movedim(3, 1)

    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x = norm("stem.1", conv("stem.0", (images - mean) / deviation, stride=4))
    for stage, depth in enumerate((2, 2, 6, 2)):
        if stage:
            x = conv(f"stages.{stage}.downsample.1", norm(f"stages.{stage}.downsample.0", x), stride=2)
        for block in (f"stages.{stage}.blocks.{number}" for number in range(depth)):
            y = norm(f"{block}.norm", conv(f"{block}.conv_dw", x, padding=3, groups=x.shape[1]))
            y = conv(f"{block}.mlp.fc2", F.gelu(conv(f"{block}.mlp.fc1", y)))
            x = x + weights[f"{block}.gamma"][:, None, None] * y
        yield x.movedim(1, 3)


def test_the_folded_backbone_is_the_published_one(convnext):
    net, images = ConvNeXt(), torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    net.load_state_dict(pretrained("critic", str(convnext)))
    truth = list(published(load_file(convnext / "model.safetensors"), images))
    torch.testing.assert_close(net(images.movedim(1, 3) * 2 - 1), truth, atol=1e-3, rtol=1e-3)


def test_another_network_is_refused(resnet):
    with pytest.raises(UserError, match="layout of timm/convnext_atto"):
        pretrained("critic", str(resnet[0]))


@pytest.mark.parametrize("after", [(8, 8), (96, 40)])
def test_resizing_is_antialiased_bilinear(after):
    x = torch.rand(2, 17, 31, 3, generator=torch.Generator().manual_seed(0))
    truth = F.interpolate(x.movedim(3, 1), after[::-1], mode="bilinear", antialias=True).movedim(1, 3)
    torch.testing.assert_close(Resize((31, 17), after)(x), truth)


@pytest.mark.parametrize(
    ("size", "channels"), [((4, 4), 1), ((311, 171), 3), ((512, 20), 4), ((512, 512), 3)]
)
def test_it_takes_any_size_and_channels(size, channels):
    with torch.device("meta"):
        critic = Critic(workload.config(size=size, channels=channels), 1)
        maps = critic.features(torch.empty(2, size[1], size[0], channels))
        assert critic(maps).shape[:2] == (2, 1) and critic.feature_loss(maps, maps).shape == ()


def test_fitting_centres_the_features():
    critic, images = Critic(workload.config(size=(16, 16)), 1), torch.rand(8, 16, 16, 3) * 2 - 1
    critic.fit(images, torch.Generator().manual_seed(0))
    for each in critic.features(images):
        assert each.mean((0, 1, 2)).abs().max() < 1e-3 and 0.6 < each.std() < 1.1
