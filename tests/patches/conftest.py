from tests.support.pool_fixtures import *  # noqa: F403
