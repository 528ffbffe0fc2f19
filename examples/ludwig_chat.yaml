# Teaches SmolLM2-135M-Instruct to turn requests into commands. Without fixkit, Ludwig cuts the
# system and user turns out of every sample, because this model's pad token also ends each turn.
#
#   fixkit run ludwig train --config examples/ludwig_chat.yaml --dataset examples/ludwig_chat.csv \
#       --skip_save_processed_input
#   fixkit run ludwig predict --model_path results/experiment_run/model \
#       --dataset examples/ludwig_chat.csv
#
# The answers are then in results/command_response.csv.
model_type: llm
base_model: HuggingFaceTB/SmolLM2-135M-Instruct

prompt:
  template: |
    <|im_start|>system
    Answer with one command for the house.<|im_end|>
    <|im_start|>user
    {request}<|im_end|>
    <|im_start|>assistant

input_features:
  - {name: request, type: text}
output_features:
  - {name: command, type: text}

preprocessing:
  split: {type: fixed, column: split}

adapter: {type: lora, r: 16, alpha: 32}

trainer:
  type: finetune
  epochs: 5
  batch_size: 4
  eval_batch_size: 4
  learning_rate: 0.002

# With Ludwig's default max_length, transformers warns once for every row.
generation: {max_new_tokens: 16, max_length: null, top_k: 1}

backend: {type: local}

fixkit:
  report: {path: results/fixkit.json}
