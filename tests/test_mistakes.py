"""Each mistake gets one line with its cause and remedy, and harms nothing."""

from helpers import digests, mastprep, refusal

FILES = {
    "signal.toml": "[tokens]\nsumary-ip = [1, 1, 4]",
    "output.toml": "[targets.1-2]\nsummary-ip = [1, 1, 1]",
    "large.toml": "[tokens]\nsummary-ip = [1, 1, 400]",
    "short.toml": "[tokens]\nsummary-ip = [4]",
    "key.toml": "[train]\nepoch = 3",
    "path.toml": '[models."../up"]',
    "broken.toml": "[train",
    "signal.yaml": "1: [ip]",
    "missing.csv": "shot_id,split\n1,train\n77,test",
    "test.csv": "shot_id,split\n1,test",
}
MISTAKES = {
    "mastprep build --source nowhere": "nowhere is not a folder: pass --source",
    "mastprep build --source cache": "holds no <id>.zarr",
    "mastprep build --source ptth://127.0.0.1/shots": "Protocol not known",
    "mastprep build --source http://me:secret@127.0.0.1/shots": "must hold no password",
    "mastprep build --leave-out 1-4": "no shot of",
    "mastprep build --leave-out bad": "--leave-out is no file, and 'bad' is not a shot number",
    "mastprep inspect --cache nowhere": "holds nothing yet",
    "mastprep verify --cache nowhere": "holds nothing to verify",
    "mastprep build --tasks 5-1": "unknown task '5-1': choose from 1-1,",
    "mastprep build --taks all": "--tasks",
    "mastprep --tasks all build": "See `mastprep --help`",
    "mastprep biuld": "No such command",
    "mastprep build --protocol revized": "did you mean 'revised'?",
    "mastprep build --split randon": "no file, and not one of official",
    "mastprep build --split missing.csv": "lacks shot 77",
    "mastprep build --split official --benchmark-files .": "has no TokaMark_data_splits.csv",
    "mastprep build --split temporal --protocol paper": "no temporal split",
    "mastprep build --shots 30421": "the split has no shot 30421",
    "mastprep build --shots some": "--shots is no file, and 'some' is not a shot number",
    "mastprep build --outliers signal.yaml": "line 1: unknown signal 'ip': did you mean 'summary-ip'?",
    "mastprep build --codecs signal.toml": "unknown signal 'sumary-ip': did you mean 'summary-ip'?",
    "mastprep build --codecs output.toml": "unknown output of task 1-2",
    "mastprep build --codecs large.toml": "must fit in its shape, [1, 1, 20]",
    "mastprep build --codecs short.toml": "write a box such as",
    "mastprep build --codecs key.toml": "unknown key 'train'",
    "mastprep build --chunk-length 5": "shorter --chunk-length (in seconds)",
    "mastprep build --chunk-length nan": "finite",
    "mastprep build --chunk-length 0.001": "holds no sample of thomson",
    "mastprep build --workers 0": "Invalid value for '--workers'",
    "mastprep tune-dct --energy 99.9": "Invalid value for '--energy'",
    "mastprep tune-dct --token-budget 10": "below the minimum size",
    "mastprep tune-dct --split test.csv": "no training shots",
    "tokatrain run --cache nowhere": "run `mastprep build --tasks all",
    "tokatrain run --tasks 4-1": "run `mastprep build --tasks 4-1",
    "tokatrain run --tasks pretrain": "not a benchmark task",
    "tokatrain run --recipe tiny": "not one of default, demo",
    "tokatrain run --recipe key.toml": "train: unknown key 'epoch': did you mean 'epochs'?",
    "tokatrain run --recipe broken.toml": "not valid TOML",
    "tokatrain run --set train.epochs=0": "train.epochs: Input should be greater than 0",
    "tokatrain run --set model.heads=5": "must be a multiple of heads",
    "tokatrain run --set epochs": "write key=value",
    "tokatrain run": "`mastprep build --tasks pretrain --cache cache`, or train from scratch with --models Scratch",
    "tokatrain run --models Base": "unknown model 'Base': did you mean 'FT-Base'?",
    "tokatrain run --set models.CNM.seed=1": "unknown model 'CNM'",
    "tokatrain run --set models=CNN": "to choose, set run.models",
    "tokatrain run --recipe path.toml": "cannot name a model",
    "tokatrain run --name ../up": "must be a plain folder name",
    "tokatrain run --set pretrain.epoch=1": "pretrain: unknown key 'epoch'",
    "tokatrain run --set finetune.freeze=backbone,heads,adapters": "nothing would learn",
    "tokatrain run --set train.rates.head=1": "Input should be 'encoder', 'backbone', 'heads' or 'adapters'",
    "tokatrain run --set train.weights.lcfs_r=2": "did you mean 'equilibrium-lcfs_r'?",
    "tokatrain run --models CNN --set train.weights.all=0": "every output of task 1-2 a weight of 0",
    "tokatrain run --set start.run=nowhere": "nowhere holds no finished model",
    "tokatrain run --models Scratch --set codecs.tokens.all=vea": "unknown codec 'vea': did you mean 'vae'?",
    "tokatrain run --models Scratch --set codecs.tokens.summary-ip.box=[1,1,99]": "must fit in its shape",
    "tokatrain run --recipe table3 --models VAE-Scratch --set codecs.tokens.all.latnet=2": "did you mean 'latent'?",
    "tokatrain pretrain --models CNN": "nothing to pretrain",
    "tokatrain evaluate --model mean --inputs ip": "did you mean 'summary-ip'?",
    "tokatrain evaluate --model mean --outputs summary-ip": "no task has an output among --outputs",
    "tokatrain report": "runs holds no scores",
    "tokatrain run --device tpu": "choose from auto, cpu",
    "tokatrain run --device cuda:99": "pass --device auto",
    "tokatrain evaluate": "Missing option '--model'",
    "tokatrain evaluate --model meen": "pass mean, persistence",
}


def test_mistakes(few, tmp_path, monkeypatch, subtests):
    monkeypatch.chdir(tmp_path)
    mastprep("build", "--tasks", "1-2", "--source", few)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    before = digests(tmp_path / "cache")
    for command, message in MISTAKES.items():
        with subtests.test(command):
            assert message in refusal(*command.split())
    assert digests(tmp_path / "cache") == before
    assert not (tmp_path / "runs").exists()
