"""The viewer's frame times at 2,000 positions by 64 sites, in headless Chromium, on a very thin model."""

import os
import shutil
import time

import numpy as np
from playwright.sync_api import expect, sync_playwright

from benchmarks.serving import serving
from benchmarks.shapes import bundle_of
from benchmarks.workload import hardware, print_table

_NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
POSITIONS = 2000
RECORD = """() => {
  window.gaps = [];
  const tick = (before) => requestAnimationFrame((now) => (gaps.push(now - before), tick(now)));
  requestAnimationFrame(tick);
}"""


def main():
    rows = []
    with serving(bundle_of("deep", "float32")) as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(viewport={"width": 1280, "height": 800})

        def timed(name, action):
            page.evaluate("gaps = []")
            start = time.perf_counter()
            action()
            seconds, gaps = time.perf_counter() - start, page.evaluate("gaps")
            rows.append([name, f"{seconds:.1f}", *(f"{gap:.0f}" for gap in np.percentile(gaps, [50, 95, 100]))])

        def settle(button):
            page.click(button)
            expect(page.locator("#status")).not_to_contain_text("positions")
            expect(page.locator("#status")).to_have_text(f"{POSITIONS} positions", timeout=300_000)

        def drag():
            box = page.locator("#base canvas").bounding_box()
            page.mouse.move(box["x"] + 1, box["y"] + 1)
            page.mouse.down()
            page.mouse.move(box["x"] + box["width"], box["y"] + box["height"], steps=150)
            page.mouse.up()

        page.goto(server.url)
        expect(page.locator("#model")).not_to_be_empty()
        page.evaluate(RECORD)
        page.fill("#prompt", "é" * (POSITIONS // 2))
        page.fill("#new-tokens", "0")
        page.fill("#pin-text", "a")
        timed("Streaming", lambda: settle("#run"))
        timed("Reading a pin's ranks", lambda: settle("#pin-form button"))
        page.click("#base [aria-selected]")
        timed("Scrolling", lambda: [page.mouse.wheel(0, -100) for _ in range(150)])
        timed("Arrow keys", lambda: [page.keyboard.press("ArrowUp", delay=20) for _ in range(150)])
        timed("Dragging in the overview", drag)
    print_table([hardware(), "Seconds", "Median frame (ms)", "95th percentile", "Slowest"], rows)


if __name__ == "__main__":
    main()
