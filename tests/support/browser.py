"""The playground in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

# Chromium calls no host but the page's.
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def is_installed():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class Page:
    def __init__(self, driver, url, width=1100, height=800):
        self.driver = driver
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        driver.get(url)
        self.settle()

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(it => it.textContent)"
        return self.driver.execute_script(script, selector)

    def facts(self, selector):
        """A <dl> as a dict."""
        return dict(zip(self.texts(f"{selector} dt"), self.texts(f"{selector} dd"), strict=True))

    def until(self, condition):
        return WebDriverWait(self.driver, 60, 0.02).until(lambda _: condition())

    def settle(self):
        self.until(lambda: self.find("#send").get_attribute("aria-disabled") == "false")

    def press(self, *keys):
        webdriver.ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def point_at(self, element):
        webdriver.ActionChains(self.driver, duration=0).move_to_element(element).perform()

    def send(self, mode, prompt, **options):
        """Fills in the form and submits it, without waiting for the answer."""
        self.find(f"[name=mode][value={mode}]").click()
        for name, value in (options | {"prompt": prompt}).items():
            # The driver cannot type an emoji.
            field = self.find(f"[name={name}]")
            self.driver.execute_script("arguments[0].value = arguments[1]", field, value)
        self.find("#send").click()

    def ask(self, mode, prompt, **options):
        self.send(mode, prompt, **options)
        self.settle()

    def replay(self):
        self.find("#replay").click()
        self.settle()
        return self.find("#verdict").text
