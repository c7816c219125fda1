# What differs from shared/conf/whisper.yaml for AISHELL.
base: whisper
init-from: openai/whisper-large-v2 # icefall's best CER is from this one.
