# What differs from shared/conf/whisper.yaml for LibriSpeech.
base: whisper
passes-per-epoch: 1 # 960 hours are six times AISHELL's.
num-epochs: 5
