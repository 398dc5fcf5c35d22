"""The logit processor that a server under test imports."""

from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor


class Script(CustomLogitProcessor):
    """Prefers the script's next token, and then the turn's end. A grammar's mask still wins."""

    def __call__(self, logits, custom_param_list):
        for row, own in zip(logits, custom_param_list, strict=True):
            request = own["__req__"]
            is_later = own.get("later") and len(request.origin_input_ids) < own["if_shorter"]
            for token in own["later" if is_later else "script"][len(request.output_ids) :][:1]:
                row[token] += 2000
            row[own["end"]] += 1000
            # Within a grammar, random weights would write blanks for a thousand tokens.
            for place, token in enumerate(own.get("closers", [])):
                row[token] += 900 - 100 * place
        return logits
