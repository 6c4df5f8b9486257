import pytest
from support.made_up import LABELS, model, rows

import jaxfid


@pytest.fixture
def audit(tmp_path):
    def run(candidates, data=None, labels=LABELS, target=None, **options):
        target = target or model("target", labels=labels)
        data = rows(60) if data is None else data
        options["settings"] = {
            "analyses": [],
            "stand_in.enabled": False,
            **options.get("settings", {}),
        }
        return jaxfid.audit(
            candidates, data, target=target, labels=labels, store=tmp_path / "store", **options
        )

    return run
