"""Every architecture of transformers at a tiny size, on two ranks against one device.

docs/reference/models.md describes the method. To run some of them by hand:

    PYTHONPATH=test/python/helpers python -m zoo results/ 'causal/llama' 'vision-language/qwen*'
"""
