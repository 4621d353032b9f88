"""Brings the header of any earlier checkpoint format up to today's.

The values here are what a format meant by lacking a key. They are frozen: a default of `Settings` may change,
and these never do. A new setting or field of the header needs a new format, and an entry for it.
"""

from typing import Any

FORMAT = 8
# A format: the settings that earlier ones may lack. Those of format 5 are in the order that identities hash.
SETTINGS: dict[int, dict[str, Any]] = {
    5: dict(
        task="generate", unlabeled="", pairs="auto", validation=0.08, size=(64, 64), channels=3,
        input_channels=1, fit="crop", resample="smooth", background=255, white_level="auto", classes=(),
        include=(), exclude=(), split="train", holdout=0.0, loader="auto", memory_gb="auto", cache_dir="",
        cache_gb=50.0, workers=0, flip=False, warp_shift=0.0, warp_zoom=0.0, warp_degrees=0.0, warp_shear=0.0,
        network="dcgan", latent=100, width=64, doublings=3, smooth=False, d_norm="batch", conditional=False,
        encoder="none", aid="none", aid_after_images=100_000, aid_pull=0.02, loss="non-saturating",
        penalty="none", penalty_weight=10.0, penalty_every=1, energy_weight=0.0, l1_weight=0.0, l2_weight=0.0,
        label_flip=0.0, dropout=0.0, g_dropout=0.0, clip=0.0, augment=(), labels=0, labelled_batch=32,
        consistency_weight=0.0, confidence=0.95, adversarial_weight=1.0, feature_matching=False, batch=64,
        accumulate=1, seed=0, optimizer="adam", lr_g=2e-4, lr_d=2e-4, beta1=0.5, beta2=0.999,
        gradient_cap=0.0, d_updates=1, g_updates=1, simultaneous=False, g_first=False, ema_half_life_images=0,
        precision="auto", kernels="auto", compile="auto", graph=True, deterministic=False, threads=0,
        steps=None, epochs=None, minutes=10.0, checkpoint_every_minutes=2.0, checkpoint_every_steps=0,
        keep_checkpoints=1, tensorboard=False, grid=0, grid_every_steps=0,
    ),
    6: dict(teacher=False, muon=0.0, warp_share=1.0),
    7: dict(
        layout="legacy", labels_file="", class_names="", zip_encoding="cp437", input_half="none",
        auto_side=64, deep=False, taper=False, d_width_share=1.0, codes=False, critic="none",
        critic_after_images=0, thumbnail_weight=0.0, feature_weight=0.0, muon_g=0.0, blend_images=0,
        standardise=False,
    ),
}  # fmt: skip
FIELDS: dict[int, dict[str, Any]] = {  # likewise, of the header itself
    5: dict(classes=(), best=True, lowest=None, held=(), mean=(), ranks=1),
    7: dict(sample=(), kept=()),
    8: dict(shapes=()),
}
REMOVED = ("class_scale",)  # it only scaled a new run's first weights
IDENTITY = tuple(SETTINGS[5])


def migrated(header: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored header with every field and setting of today's format."""
    config = {key: value for key, value in header["config"].items() if key not in REMOVED}
    for since in SETTINGS | FIELDS:  # not only the later ones: some gained settings while they were current
        header, config = FIELDS.get(since, {}) | header, SETTINGS.get(since, {}) | config
    return header | {"config": config}
