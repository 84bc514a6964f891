# The same questions, answered in the model's own words.
task: dpmesh_facts_generated
dataset_path: json
dataset_kwargs:
  data_files:
    test: facts.jsonl
test_split: test
output_type: generate_until
doc_to_text: text
doc_to_target: " {{choices[answer]}}"
generation_kwargs:
  until: [".", ",", ";", "!", "\n"]
  max_gen_toks: 8
  do_sample: false
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
