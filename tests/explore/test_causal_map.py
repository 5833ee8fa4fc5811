import pytest

import metaprobe as mp
from tests import planted
from tests.report.browser import chromium, opened

pytestmark = pytest.mark.slow
SUBJECT = planted.plant(n=120)


@pytest.fixture(scope="module")
def mapped():
    answers = mp.answer(SUBJECT.model, SUBJECT.task)
    return answers, mp.causal_map(SUBJECT.model, answers, n_pairs=12)


def test_a_cell_holds_the_replies_that_a_plain_patch_gives(mapped):
    answers, shown = mapped
    model, prompts = SUBJECT.model, {reply.item.id: reply.prompt for reply in answers}
    changed = shown.changed("subject's last token", planted.LAYER)
    assert len(changed) >= 6 and changed.response.str.contains("know").any()
    for row in changed.itertuples():
        state = model.capture([prompts[row.donor]], planted.LAYER, "subject")[0, 0]
        patch = mp.Patch(state, planted.LAYER, at="subject")
        assert [g.text for e in ([], [patch]) for g in model.generate([prompts[row.id]], edits=e)] == [
            row.unedited,
            row.response,
        ]
    assert shown.changed("subject's last token", model.n_layers - 1).empty  # no later token reads it
    assert set(shown.replies.id).isdisjoint(reply.item.id for reply in answers.test)
    with pytest.raises(mp.InputError, match="no such cell"):
        shown.changed("subject", 0)


def test_clicking_a_cell_shows_its_replies_and_no_others(mapped, tmp_path):
    shown, path = mapped[1], tmp_path / "map.html"
    path.write_text(f'<!doctype html><meta charset="utf-8">{shown._repr_html_()}', encoding="utf-8")
    with chromium() as browser, opened(browser, path.as_uri(), path.as_uri()) as page:
        for layer in (0, planted.LAYER):
            page.locator(".mp-map summary").nth(layer).click()
            replies = page.locator(".mp-panel:visible td:last-child").all_text_contents()
            assert replies == shown.changed(shown.figure.rows[0], layer).response.tolist()
            assert page.locator("details[open]").count() == 1
