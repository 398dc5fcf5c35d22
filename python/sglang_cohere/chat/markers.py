"""The generations of Cohere's chat format, and the markers that they write."""

import enum

START_THINKING = "<|START_THINKING|>"
END_THINKING = "<|END_THINKING|>"
START_ACTION = "<|START_ACTION|>"
END_ACTION = "<|END_ACTION|>"
START_RESPONSE = "<|START_RESPONSE|>"
END_RESPONSE = "<|END_RESPONSE|>"
START_TEXT = "<|START_TEXT|>"
END_TEXT = "<|END_TEXT|>"
USER = "<|USER_TOKEN|>"
SYSTEM = "<|SYSTEM_TOKEN|>"
CHATBOT = "<|CHATBOT_TOKEN|>"
END_OF_TURN = "<|END_OF_TURN_TOKEN|>"

OPENERS = (START_THINKING, START_ACTION, START_RESPONSE, START_TEXT)
CLOSERS = (END_THINKING, END_ACTION, END_RESPONSE, END_TEXT)


class Generation(enum.Enum):
    COMMAND_4 = START_TEXT
    COMMAND_3 = START_RESPONSE
    COMMAND_R = CHATBOT
    OTHER = ""
    """A template that is not Cohere's, as a fine-tuned model may have."""

    @classmethod
    def of(cls, templates: str) -> "Generation":
        # Command 5 writes its calls as XML, and no open checkpoint has it.
        if "<cofl:" in templates:
            return cls.OTHER
        return next(generation for generation in cls if generation.value in templates)
