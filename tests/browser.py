import contextlib
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def chromium(address, **options):
    """The page, and the addresses that it asks for. Fails if it has an error."""
    assert shutil.which("chromium"), "install the packages in .ci/packages"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, asked, errors = browser.new_page(**options), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        yield page, asked
        assert not errors
        browser.close()
