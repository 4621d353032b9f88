"""A setting that a run cannot use is refused, or named."""

import pytest
import torch
from safetensors.torch import load_file

import ganforge
from ganforge import UserError
from ganforge.config import rules
from ganforge.config.recipe import built_in, read


@pytest.mark.parametrize(
    ("recipe", "idle"),
    [
        ("colorize-lsgan", dict(latent=7, doublings=0, input_channels=1)),
        ("ss-dcgan", dict(penalty_weight=3, penalty_every=2, aid_pull=1, aid_after_images=0, confidence=0)),
        ("resnet-wgan", dict(beta2=0.1, warp_share=0.5)),
    ],
)
def test_a_setting_with_nothing_to_tune_is_named_and_changes_no_weight(recipe, idle, classes, tiny, tmp_path):
    def weights(name, settings):
        run = ganforge.train(
            classes, tmp_path / name, recipe=recipe, steps=2, **tiny | {"size": 16} | settings
        )
        return load_file(run / "checkpoints/step-00000002.safetensors")

    torch.testing.assert_close(weights("idle", idle), weights("plain", {}), rtol=0, atol=0)
    remarks = rules.idle(read(recipe)["cpu"].updated(idle), idle)
    assert sorted(remark.split()[1] for remark in remarks) == sorted(idle)


def test_a_setting_in_use_draws_no_remark():
    for recipe in built_in():
        assert not list(rules.idle(read(recipe)["cpu"], {}))
    asked = dict(
        latent=7, doublings=2, penalty="r1", penalty_weight=3, aid="resnet18", aid_pull=0.1, beta2=0.9
    )
    assert not list(rules.idle(read("defects")["cpu"].updated(asked), asked))


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [("semi", "penalty", "r1"), ("colorize", "conditional", True), ("dcgan", "l1_weight", 1)],
)
def test_a_part_that_the_task_cannot_have_is_refused(recipe, key, value, classes, tmp_path):
    with pytest.raises(UserError, match=f"{key} is not used by task="):
        ganforge.train(classes, tmp_path / "run", recipe=recipe, **{key: value})
