"""Asks many things about one picture. It is encoded once, and the answers are written side by side.

python examples/many_questions.py photo.jpg "What is this?" "What colours does it have?"
"""

import argparse

import sgl_lang as sgl


@sgl.function
def ask(s: sgl.ProgramState, picture: str, questions: list[str]) -> None:
    s += sgl.user_begin() + sgl.image(picture)
    forks = s.fork(len(questions))
    forks += [question + sgl.user_end() + sgl.assistant(sgl.gen("answers", max_tokens=64)) for question in questions]
    forks.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", help="a path or a URL")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    args = parser.parse_args()
    state = ask.run(args.picture, args.questions, temperature=0, backend=sgl.RuntimeEndpoint(args.url))
    for question, answer in zip(args.questions, state["answers"], strict=True):
        print(f"{question}\n    {answer.strip()}")
