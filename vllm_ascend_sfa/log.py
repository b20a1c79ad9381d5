"""The plugin's logger. It sits below vLLM's, so it follows vLLM's format and level."""

import logging

logger = logging.getLogger("vllm.ascend_sfa")
