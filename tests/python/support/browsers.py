"""Starts headless browsers that can resolve no name, and so reach only 127.0.0.1."""

import os
from pathlib import Path

from selenium import webdriver

from program import find_or_skip


def start_chromium(downloads):
    """The system's own, as conda-forge has none."""
    program = find_or_skip("chromium", "chromium-browser")
    driver = find_or_skip("chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.enable_bidi = True
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    for flag in ("headless", "no-first-run", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    for feature in ("gpu", "quic", "background-networking", "component-update", "sync"):
        options.add_argument(f"--disable-{feature}")
    settings = {"download.default_directory": str(downloads)}
    settings["profile.default_content_setting_values.automatic_downloads"] = 1
    options.add_experimental_option("prefs", settings)
    if os.geteuid() == 0:
        # It does not start as root otherwise.
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def start_firefox(downloads):
    """The one of env/web.txt, with the libraries beside it."""
    prefix = Path(os.environ["SHARDLM_WEB_TOOLS"])
    options = webdriver.FirefoxOptions()
    options.binary_location = str(prefix / "bin/FirefoxApp/firefox")
    options.enable_bidi = True
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)
    options.set_preference("network.proxy.type", 0)
    options.set_preference("network.connectivity-service.enabled", False)
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(downloads))
    options.set_preference("browser.download.alwaysOpenPanel", False)
    env = os.environ | {"LD_LIBRARY_PATH": str(prefix / "lib")}
    service = webdriver.FirefoxService(str(prefix / "bin/geckodriver"), env=env)
    return webdriver.Firefox(options, service)


BROWSERS = {"chromium": start_chromium, "firefox": start_firefox}
