import contextlib

import pytest
from ssh_hosts import SshHosts


@pytest.fixture
def hosts(lab, network):
    """The test starts them."""
    with contextlib.closing(SshHosts(lab, network)) as hosts:
        yield hosts
