import pytest

import ganforge
from ganforge import UserError
from ganforge.config import recipe


def test_dcgan_2015_is_the_published_recipe_on_every_device():
    cpu, cuda = recipe.read("dcgan-2015").values()
    assert cpu == cuda
    assert (cpu.size, cpu.latent, cpu.width, cpu.batch, cpu.epochs) == ((64, 64), 100, 64, 64, 25)
    assert (cpu.lr_g, cpu.lr_d, cpu.beta1, cpu.beta2, cpu.ema_half_life_images) == (2e-4, 2e-4, 0.5, 0.999, 0)


def test_dcgan_is_narrower_on_a_cpu():
    cpu, cuda = recipe.read("dcgan").values()
    assert (cpu.width, cuda.width, cpu.minutes, cpu.size) == (32, 64, 10, "auto")
    assert cpu.ema_half_life_images > 0


@pytest.mark.parametrize("name", recipe.built_in())
def test_a_printed_recipe_reads_back_as_notepad_saves_it(name, tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text(ganforge.recipes(name), "utf-8-sig", newline="\r\n")
    assert recipe.read(file) == recipe.read(name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[cuda]\nbacth = 3", "unknown setting 'bacth'; the nearest is 'batch'"),
        (b"", "holds no settings"),
        (b"[gpu]\nbatch = 3", r"unknown table \[gpu\]"),
        (b"width = 8\r\nlr_g = 0,0002\r\n", "not valid TOML.*line 2.*: lr_g = 0,0002$"),
        (b"width = 8\nlr_g =", "not valid TOML.*: lr_g =$"),
        ("batch = 3".encode("utf-16"), "saved as UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(content, message, tmp_path):
    file = tmp_path / "mine.toml"
    file.write_bytes(content)
    with pytest.raises(UserError, match=rf"mine\.toml.*{message}"):
        recipe.read(file)


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(UserError, match="the nearest recipe is dcgan-2015"):
        recipe.read("dcgan2015")
