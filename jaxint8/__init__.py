from jaxint8 import ops
from jaxint8._runtime import extension as _extension
from jaxint8._runtime.info import info
from jaxint8._runtime.warning import QuantizationWarning
_extension.register_early()
