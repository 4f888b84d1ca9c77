from unittest.mock import patch

from preferent.distributed.runtime import Runtime
from preferent.text.model_source import ModelSource
from preferent.text.modeling import engine
from preferent.text.modeling.trainable_model import load_engine
from tests import tiny


def test_runtime_checks_each_architecture_once(model_of, tmp_path):
    other_weights = tiny.save_model(tmp_path)
    directories = [model_of("llama"), model_of("bloom"), other_weights, model_of("bloom")]
    runtime = Runtime("fp32")
    with patch.object(engine, "check_packing_support", wraps=engine.check_packing_support) as check:
        engines = [load_engine(ModelSource(directory), runtime) for directory in directories]
    assert check.call_count == 2
    assert [loaded.is_packed for loaded in engines] == [True, False, True, False]
