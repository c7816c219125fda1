"""A prepared corpus, opened for training: its cuts, features, tokens and augmentation."""

import logging
import random
import re
from itertools import zip_longest

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.features import Features
from nunatak.config import Flags
from nunatak.data.batching.augment import SpecAugment, SpeedPerturb, Transform
from nunatak.data.batching.config import AugmentConfig
from nunatak.data.batching.planned_data import Source
from nunatak.data.corpus import AsrDataModule
from nunatak.data.index import CutIndex
from nunatak.data.run import Run
from nunatak.data.tts_corpus import TtsDataModule, stored_mel_config
from nunatak.data.workdir import MUSAN_MANIFEST
from nunatak.errors import UserError
from nunatak.models.asr.assembly import WholeModel, count_inner_vocabularies
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.base import Encoder
from nunatak.models.heads.config import LossConfig
from nunatak.models.pretrained.family import lacks_heads
from nunatak.models.pretrained.registry import stored_features
from nunatak.recipe.finetune import kept_tokenizer
from nunatak.recipe.languages import corpus_languages
from nunatak.recipe.mix import check_characters, mixed_sources, open_mixed
from nunatak.recipe.punctuation import restore_punctuation
from nunatak.tasks.asr.config import TokenizerConfig
from nunatak.tasks.tts.task import TextFacts
from nunatak.text.tokenizer import WORD_START, Tokenizer
from nunatak.text.tokenizer.loading import load_tokenizer, tokenizer_from_state
from nunatak.text.tokenizer.make import TrainingText, named_tokenizer, smaller_tokenizers
from nunatak.text.tokenizer.multilingual import MultilingualTokenizer
from nunatak.text.tokenizer.pieces import MODEL_NAME, SentencePieceTokenizer
from nunatak.text.tokenizer.tts import SpokenTokenizer
from nunatak.training.optim.config import ScheduleConfig

logger = logging.getLogger(__name__)

_STORED_SPEEDS = 3  # icefall stores each cut at 0.9, 1.0 and 1.1 times its speed.


class _Corpus:
    """The run's training and validation cuts, as its data module chooses them."""

    def __init__(self, run: Run) -> None:
        self._run, module = run, run.data_module
        self._manifests = manifests = run.folders.cuts(module)
        module.recall(run.folders.work, manifests)
        prepared = manifests.parts()
        train, valid = module.train_parts(prepared), module.valid_parts(prepared)
        if not train:
            raise UserError(
                f"{manifests.folder} has no training part, only {', '.join(prepared)}. Prepare one."
            )
        self.train_cuts = CutIndex([manifests.path(part) for part in train])
        self.valid_cuts = CutIndex([manifests.path(part) for part in valid]) if valid else None
        self._parts = ", ".join(train), ", ".join(valid) or "nothing, as no dev part is prepared"

    def train_sources(self) -> list[Source]:
        """The training cuts that the data module keeps, as one source of weight 1."""
        logger.info("Training on %s; validating on %s.", *self._parts)
        cuts = self._run.data_module.train_cuts(self.train_cuts)
        if len(cuts) != len(self.train_cuts):
            logger.info(f"The recipe's filter keeps {len(cuts)} of {len(self.train_cuts)} cuts.")
        return [Source(cuts)]


def _stored_passes(cuts: CutIndex) -> int:
    """icefall stores each cut at three speeds, so two thirds of its ids end in a speed."""
    rows = random.Random(0).sample(range(len(cuts)), min(len(cuts), 50))
    has_copies = any(re.search(r"_sp\d\.\d+$", cuts[row]["id"]) for row in rows)
    return _STORED_SPEEDS if has_copies else 1


def lr_passes_in_epochs(run: Run) -> Flags:
    if not (lr_passes := run.settings[ScheduleConfig].lr_passes):
        return {}
    stored = _stored_passes(_Corpus(run).train_cuts)
    return {"lr_epochs": lr_passes / max(run.settings[AugmentConfig].passes_per_epoch, stored)}


class AsrCorpus(_Corpus):
    """A corpus for speech recognition. With --init-from, `features` are those of that model."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert isinstance(run.data_module, AsrDataModule)
        self._module, self.metric = run.data_module, run.data_module.metric
        self.features: Features = self.train_cuts.feature_config() or FeatureConfig(
            self._module.sample_rate
        )
        if run.starting_model:
            self.features = stored_features(run.starting_model[0])
        self._mixed = open_mixed(run, self.features, self.train_cuts)
        indexes = [self.train_cuts, *(corpus.cuts for corpus in self._mixed)]
        self._languages = corpus_languages(run, indexes)
        valid = [self.valid_cuts, *(corpus.valid_cuts for corpus in self._mixed)]
        told = [
            pair for own in (indexes, valid) for pair in zip(own, self._languages, strict=False)
        ]
        restore_punctuation(run, [(cuts, language) for cuts, language in told if cuts])
        self._text = TrainingText(
            lambda: (text for index in indexes for text in index.texts()), sum(map(len, indexes))
        )

    def train_sources(self) -> list[Source]:
        """The training cuts that the data module keeps, weighted by --passes-per-epoch.

        The corpora of --mix follow, each with the weight that gives it its share.
        """
        passes = max(
            1.0, self._run[AugmentConfig].passes_per_epoch / _stored_passes(self.train_cuts)
        )
        own = [source._replace(weight=passes) for source in super().train_sources()]
        sources = zip_longest(mixed_sources(own, self._mixed), self._languages)
        return [source._replace(language=language) for source, language in sources]

    def tokenizers(self, encoder: Encoder | WholeModel) -> list[Tokenizer]:
        """The final tokenizer, and then one for each intermediate layer with its own vocabulary."""
        run, text = self._run, self._text
        final = kept_tokenizer(run, text) or self._new_tokenizer(encoder)
        if isinstance(final, MultilingualTokenizer):
            final = final.for_languages(self._languages)
        check_characters(self._mixed, final)
        names = run[TokenizerConfig].inter_tokenizers
        self._check_coverage(final)
        if run.starting_model and not lacks_heads(run.starting_model[0]):
            state = run.starting_model[0]
            inner = [tokenizer_from_state(each) for each in state.get("inter_tokenizers", ())]
            if inner and final.symbols != tokenizer_from_state(state["tokenizer"]).symbols:
                inner = smaller_tokenizers(final, len(inner), text)
            return [final, *inner]
        levels = count_inner_vocabularies(encoder, run[HeadsConfig], len(names))
        if not levels:
            return [final]
        if len(names) not in (0, levels):
            raise UserError(
                f"--inter-tokenizers names {len(names)} for {levels} inner layers. Give one for "
                "each of --inter-layers, which lie below the encoder's last layer."
            )
        inner = [named_tokenizer(name, text) for name in names] or smaller_tokenizers(
            final, levels, text
        )
        logger.info(f"The inner vocabularies have {[each.vocab_size for each in inner]} tokens.")
        return [final, *inner]

    def _check_coverage(self, tokenizer: Tokenizer) -> None:
        """Refuse a high OOV rate, since a model that trains on <unk> learns to emit it."""
        counts = self.train_cuts.token_counts(tokenizer)
        if counts.has_many_unknown:
            characters = (c for c, _ in self._text.characters.most_common() if c != WORD_START)
            lacking = [c for c in characters if tokenizer.unk_id in tokenizer.encode(c)]
            raise UserError(
                f"{counts.unknown.sum()} of the {counts.tokens.sum()} training tokens are unknown, "
                f"since the tokenizer lacks characters such as {' '.join(lacking[:10])}. Run stage "
                "2 again, or learn tokens from this text with --tokenizer char or --tokenizer 500 "
                "and no --init-vocabulary checkpoint."
            )

    def _new_tokenizer(self, encoder: Encoder | WholeModel) -> Tokenizer:
        config = self._run[TokenizerConfig]
        if name := config.tokenizer:
            tokenizer = named_tokenizer(name, self._text, config.piece_model or "bpe")
        else:
            tokenizer = self._prepared_tokenizer(config.piece_model)
        if tokenizer.is_characters or not encoder.needs_characters:
            return tokenizer
        if name:
            raise UserError(
                f"this model trains on characters, and --tokenizer {name} has longer pieces. "
                "Leave it out, or use --model deepspeech2."
            )
        logger.info("This model trains on the characters of the text, not on stage 2's pieces.")
        return self._text.char_tokenizer()

    def _prepared_tokenizer(self, piece_model: str | None) -> Tokenizer:
        """Stage 2's tokenizer. It must match --piece-model, unless the user has named it."""
        folders = self._run.folders
        lang_dir = folders.lang_dir or folders.work.lang_dir()
        tokenizer = load_tokenizer(lang_dir)
        is_named = folders.lang_dir or lang_dir.name == "lang_given"
        found = tokenizer.piece_model if isinstance(tokenizer, SentencePieceTokenizer) else None
        if piece_model and found not in (None, piece_model) and not is_named:
            raise UserError(
                f"{lang_dir / MODEL_NAME} has {found} pieces, and this run takes {piece_model} "
                f"pieces. Run prepare.sh --stage 2 --units {piece_model}, or give --piece-model "
                f"{found} to keep these, as a run that began on them must."
            )
        return tokenizer

    def transforms(self) -> list[Transform]:
        """The data module's transforms, adapted to offline speed perturbation and to CR-CTC."""
        config, loss = self._run[AugmentConfig], self._run[LossConfig]
        noise = self._noise(config)
        listed = self._module.transforms(config, noise)
        if listed is None:
            listed = AsrDataModule.transforms(self._module, config, noise) or []
        transforms = list(listed)
        if config.speed_perturb and _stored_passes(self.train_cuts) > 1:
            logger.info(
                "The cuts are stored at several speeds, so their speed is not changed again."
            )
            transforms = [each for each in transforms if not isinstance(each, SpeedPerturb)]
        if loss.cr_ctc:
            places = [i for i, each in enumerate(transforms) if isinstance(each, SpecAugment)]
            if not places:
                raise UserError(
                    "--cr-ctc true makes its views by masking. Add SpecAugment to the recipe's "
                    "transforms."
                )
            transforms[places[-1] : places[-1] + 1] = transforms[places[-1]].in_two_views(
                loss.time_mask_ratio
            )
        return transforms

    def _noise(self, config: AugmentConfig) -> CutIndex | None:
        path, noise = self._manifests.folder / MUSAN_MANIFEST, None
        if config.enable_musan and not path.is_file():
            raise UserError(
                f"this run mixes in MUSAN's noise, and {path} is missing. Run prepare.sh with "
                "--download-musan true or --musan-dir DIR, or give --enable-musan 0 to train "
                "without noise."
            )
        if config.enable_musan is not False and path.is_file():
            noise = CutIndex([path])
            if noise.feature_config() != self.features:
                raise UserError(
                    f"{path} has other feature settings than the speech. Run stage 1 again with "
                    "--musan-dir, or give --enable-musan false."
                )
            logger.info("Training with noise from %s.", path)
        self._run.group.check_agreement({"the noise data": noise and noise.fingerprint})
        return noise


class TtsCorpus(_Corpus):
    """A corpus for text-to-speech, with its mel settings, its tokenizer and its text statistics."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert isinstance(run.data_module, TtsDataModule)
        cuts, lang_dir = self.train_cuts, run.folders.lang_dir or run.folders.work.lang_dir()
        self.features, self.tokenizer = stored_mel_config(cuts), SpokenTokenizer.load(lang_dir)
        counts = cuts.token_counts(self.tokenizer)
        if counts.unknown.any():
            raise UserError(
                f"{lang_dir} lacks tokens for {cuts[int(counts.unknown.argmax())]['id']}, so it "
                "was made from other text. Run prepare.sh --stage 2"
            )
        self.text = TextFacts(
            rule=run.data_module.text_rule,
            most_tokens=int(counts.tokens.max()),
            frames_per_token=float(cuts.frames.sum() / counts.tokens.sum()),
        )
