"""The list of flagged conversations."""

from playwright.sync_api import expect

from tests.support.browsing import finished, retype, sent_requests, visit
from tests.support.openai_client import alerts_in, complete, connected


def test_the_list_needs_the_token_and_opens_the_very_tokens_at_the_flagged_cell(page, bundle, tmp_path):
    path = tmp_path / "concepts.toml"
    path.write_text('["<img src=x onerror=window.ran=1>"]\nterms = ["a"]\nsites = "1-2"\nthreshold = 0')
    with connected(bundle, monitor=path, keep_alerts=5, token="s3cret") as (server, app, client):
        requests = sent_requests(visit(page, server.url))
        expect(page.locator("#alerts-note")).to_contain_text("Enter the access token")
        retype(page, "#token", "s3cret")
        page.keyboard.press("Tab")
        expect(page.locator("#alerts-note")).to_contain_text("No conversation")
        # One token for each character, which is not how the tokenizer splits this text.
        ids = [app.service.bundle.prompter.text_ids(character)[0] for character in "ab cd <b>ef\r\n" * 5]
        alert = max(alerts_in(complete(client, ids, max_tokens=0)), key=lambda each: each["score"])
        page.click("#alerts-refresh")
        entry = page.locator("#alert-list button")
        expect(entry).to_contain_text(f"<img src=x onerror=window.ran=1> {alert['score']:.1f} at block")
        entry.click()
        finished(page, len(ids))
        assert requests[0]["input_token_ids"] == ids
        cell = page.locator(f"#base-{alert['position']}-{int(alert['site'][6:9])}")
        for _ in range(2):
            expect(cell).to_have_attribute("aria-selected", "true")
            expect(cell).to_be_in_viewport()
            expect(page.locator("#curves")).to_contain_text(f"{alert['score']:.1f}")
            page.reload()
            finished(page, len(ids))
        retype(page, "#prompt", "12")
        page.click("#run")
        finished(page, 2)
