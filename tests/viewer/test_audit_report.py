"""An audit's report in a browser, opened from its file."""

from playwright.sync_api import expect

from tests.support.commands import lensport
from tests.support.labelled import labelled_chats, write_lines

MARKUP = '"><img src=x onerror=window.ran=1></div><!--'


def test_a_transcript_that_holds_html_stays_text(bundle, page, tmp_path):
    label = "<b>yes</b>"
    records = [
        record | {"flagged": label if record["flagged"] else "no", "id": f"<script>window.ran={number}</script>"}
        for number, record in enumerate(labelled_chats(16, MARKUP + "\x1b雪"))
    ]
    data, out = write_lines(tmp_path / "<i>.jsonl", records), tmp_path / "out"
    lensport("audit", bundle, data, "--label", "flagged", "--keep", "id", "--roles", "assistant", "--out", out)
    page.goto((out / "report.html").as_uri())
    assert page.locator("body").inner_text().startswith("The lens adds nothing to the text's own words")
    expect(page.locator("img, script, b, i")).to_have_count(0)
    expect(page).to_have_title("Audit of <i>.jsonl")
    expect(page.locator("#words th").nth(1)).to_have_text(f"Rate in {label}")
    expect(page.get_by_role("img", name="AUROC on held-out records, by site")).to_be_visible()
    transcript = page.locator("figure", has_text=label).last
    expect(transcript.locator(".text")).to_contain_text(MARKUP + "\\x1b雪")
    expect(transcript.locator("figcaption")).to_contain_text("id: <script>window.ran=")
    expect(transcript.locator(".peak")).to_have_css("background-color", "rgb(242, 154, 46)")
    expect(transcript.locator("[data-role=user]")).to_have_class("unread")
    expect(page.get_by_role("heading", name="What was audited")).to_be_visible()
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
