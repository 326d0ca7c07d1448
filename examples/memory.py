"""An agent that remembers each user from one conversation to the next.

python examples/memory.py
"""

import loopwright as lw

# Add store="sqlite:///runs.db" to keep the memories when the process ends.
agent = lw.Agent("auto", instructions="Answer briefly.", extensions=[lw.Memory()])

CONVERSATIONS = [
    ("user-1", "Please remember that my dog is called Biscuit."),
    ("user-1", "What is my dog called?"),
    ("user-2", "What is my dog called?"),
]

if __name__ == "__main__":
    for user, prompt in CONVERSATIONS:
        print(f"{user}: {prompt}")
        print(agent.run_sync(prompt, user=user).output)
