import re

import pytest


def refused(option, cause, remedy):
    """Expect "<option>: <cause>. <remedy>." with these words in its three parts."""
    option, cause, remedy = map(re.escape, (option, cause, remedy))
    return pytest.raises(ValueError, match=rf"{option}.*: .*{cause}.*\. (?=[A-Z]).*{remedy}.*\.")
