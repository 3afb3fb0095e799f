"""conf/, as `optracker train`, other Hydra apps and a wheel's users see it."""

import inspect
import os
import subprocess
import sys
import zipfile

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.utils import get_class

from lightning_jobs import ROOT
from optracker.integrations.hydra.configs import compose_config, plain, settings_of
from optracker.settings import Settings


def test_the_group_holds_every_setting_at_its_default():
    config = compose_config([])
    assert set(config.optracker) == {"_target_", *Settings.names()}
    assert settings_of(config) == Settings(blacklist={"ops": [], "modules": []})


@pytest.mark.parametrize("model", ["gpt", "resnet", "lstm"])
def test_a_models_config_holds_its_constructors_defaults(model):
    values = plain(compose_config([f"model={model}"]), "model")
    parameters = inspect.signature(get_class(values.pop("_target_"))).parameters
    assert values == {name: parameter.default for name, parameter in parameters.items()}


def test_another_app_sees_our_one_group_and_keeps_its_own_keys(tmp_path):
    (tmp_path / "app.yaml").write_text("model: small\ntrainer: mine\n")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        groups = GlobalHydra.instance().hydra.list_all_config_groups()
        config = compose("app", ["model=gpt", "+optracker=default"])
    assert [group for group in groups if not group.startswith("hydra")] == ["optracker"]
    assert (config.model, config.optracker.device) == ("gpt", "auto")


def test_a_wheel_ships_the_configs_and_the_plugin(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    script = (
        "from optracker.cli import main; main(['train', 'model=lstm', '--cfg', 'job']); "
        "import hydra_plugins.optracker_search_path as plugin; "
        "print(plugin.__file__, plugin.config_folder())"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert "demo.LSTM" in printed and "optracker.OpTrackerCallback" in printed
    assert printed.splitlines()[-1].count(str(tmp_path.resolve() / "site")) == 2
