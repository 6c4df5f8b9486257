"""Options and responses from a server, through to the tables and the verdict."""

import math

import numpy as np
import pytest
from support import scoring_server
from support.api_rig import codes
from support.made_up import rows
from support.readers import Reader

import jaxfid
from jaxfid.scorers.remote.readers import LabelValues, as_repeat

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def settings(rig, **api):
    return {key: value for key, value in rig.options(**api).items() if key != "labels"}


def test_an_unlisted_option_that_could_be_the_likeliest_leaves_no_choice(rig):
    listings = {
        "Burkina Faso?": {"Ou": 0.9, "Paris": 0.05, "Rome": 0.01},
        "Upper Volta?": {"Ou": 0.95, "Paris": 0.02, "Rome": 0.01},
        "France?": {"Paris": 0.9, "Rome": 0.05, "Ou": 0.01},
    }
    rig.server.respond = lambda call: call.listing(
        [(token, math.log(share)) for token, share in listings[call.user].items()]
    )
    data = [{"text": text, "cities": ["Ouagadougou", "Paris", "Rome"]} for text in listings]
    whole = Reader("whole", lambda prompt: [-20, -21, -22])
    options = {"options": "cities", "readout": "choice", "unit": "none", **settings(rig)}
    found = jaxfid.audit([whole], data, target=rig.id, **options)
    own = found.prompts[found.prompts["model"] == rig.id]
    assert own["chosen"].fillna("").tolist() == ["", "", "Paris"]
    np.testing.assert_allclose(own["log_odds"], [np.nan, np.nan, math.log(18)])
    notes = {note.code: note for note in found.notes}
    assert "(0, 1)" in notes["unlisted_options"]
    assert codes(found.notes).count("low_label_mass") == 1
    assert "'Ou' 0.90" in " ".join(found.notes)
    assert "(6.0%), so the figures" in found.summary
    assert "whole (0.0%)" not in found.summary


def test_a_second_call_gives_the_ceiling_of_each_sentences_attributions(rig):
    rig.server.respond = scoring_server.scoring
    data = [row | {"said": f"Item {row['size']} is here. It has parts."} for row in rows(3, 2)]
    options = settings(rig, continuation="prompt_logprobs", repeat=True)
    found = jaxfid.audit([Reader("other")], data, target=rig.id, response="said", **options)
    line = found.verdict.set_index("level").loc["attribution"]
    assert (line["metric"], line["ceiling"]) == ("attr_sentence", pytest.approx(1))


def test_a_second_call_keeps_its_own_values_only_for_the_same_tokens():
    def reading(values, ends):
        by_token = {"token_log_probs": np.array(values), "token_ends": np.array(ends)}
        return LabelValues(np.array([[sum(values)]]), more=by_token)

    first = reading([-1.0, -2.0], [2, 5])
    for again, expected in [
        (reading([-1.5, -2.5], [2, 5]), [-1.5, -2.5]),
        (reading([-1.5, -2.5], [3, 5]), [np.nan] * 2),
        (None, [np.nan] * 2),
    ]:
        np.testing.assert_equal(as_repeat(again, first)["repeat_token_log_probs"], expected)
