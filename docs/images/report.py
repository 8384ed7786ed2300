"""Remake report.png from the real report of the demo's audit. Needs Chromium and Playwright."""

import shutil
from pathlib import Path

from langchain_core.messages import HumanMessage, SystemMessage
from playwright.sync_api import sync_playwright

from langchain_context_budget import replay
from langchain_context_budget.reporting import audit
from langchain_context_budget.testing import ScriptedChatModel

model = ScriptedChatModel(replies=audit.auditor, window=1_000_000)
messages = [SystemMessage(audit.SYSTEM)]
for text in audit.requests(90):
    messages.append(HumanMessage(text))
    messages.append(reply := model.invoke(messages))
    for call in reply.tool_calls:
        messages.append(audit.ledger.invoke(call))
        messages.append(model.invoke(messages))

state = {"name": "An invoice audit, on a scripted model", "messages": messages}
report = replay(state, 8_000, tools=[audit.ledger]).to_html()

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 980, "height": 800})
    page.set_content(report)
    last = page.locator("details").nth(2).bounding_box()
    clip = {"x": 0, "y": 10, "width": 980, "height": last["y"] + last["height"] - 10}
    page.screenshot(path=Path(__file__).with_suffix(".png"), clip=clip)
