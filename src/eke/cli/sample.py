from eke.cli.display import LiveProgress, print_json
from eke.cli.options import JsonOption


def sample(as_json: JsonOption = False) -> None:
    """Download SmolLM2-135M-Instruct, convert it to a Q8_0 GGUF and print its path."""
    from eke.model.sample import sample_model

    with LiveProgress() as progress:
        path = sample_model(progress)
    if as_json:
        print_json({"path": str(path)})
    else:
        print(path)
