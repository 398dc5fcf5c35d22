# A task for lm-evaluation-harness that needs no download. Its questions are model-written and
# model-labelled. Run it from the repository's root, as docs/guide.md shows.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/lm_eval/capitals.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: "{{cities}}"
doc_to_target: "{{answer}}"
metric_list:
  - metric: acc
