import os
import sys

import pytest


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    """Firefox from the tools' environment."""
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = f"{sys.prefix}/bin/FirefoxApp/firefox"
    variables = {"LD_LIBRARY_PATH": f"{sys.prefix}/lib", "HOME": str(tmp_path_factory.mktemp("browser"))}
    service = webdriver.FirefoxService(f"{sys.prefix}/bin/geckodriver", env=os.environ | variables)
    with webdriver.Firefox(options, service) as firefox:
        yield firefox
