"""The workload on each peer, in its fastest documented set-up. A module runs in that peer's own environment."""


def openai_client(url):
    import openai

    return openai.AsyncOpenAI(base_url=url, api_key="none", http_client=openai.DefaultAioHttpClient())
