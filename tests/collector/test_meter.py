"""Power and conditions, through the real pynvml and the stand-in driver."""

import time
from dataclasses import replace

import pytest

from gpucast_collector.cases import TimingSettings
from gpucast_collector.devices import local_devices
from gpucast_collector.meter import Meter, Timer
from gpucast_collector.nvml import GpuLost, NoGpu, Sensors

CALL_MS = 5


def measured(driver, settings, *, power=True, context=None, gpu=None, **loaded):
    """The readings of a kernel that puts the driver in the state ``loaded`` while it runs."""
    [device] = local_devices(simulate=True, gpu=gpu)
    meter = Meter(device, settings)
    driver.set(**context or {})
    meter.settle()
    Sensors.at(0).power_w()
    driver.set(**loaded)

    def run(rounds):
        time.sleep(rounds * CALL_MS / 1e3)
        return rounds * CALL_MS

    return meter.measure(Timer(run=run, calls=1, timing="graph", cache="cold"), power)


@pytest.fixture
def timing_only(hasty):
    return replace(hasty, idle_window_s=0)


def test_power_is_read_between_steps_of_the_counter(driver):
    row = measured(driver, TimingSettings(power_warm_up_s=0.1), watts=300)
    assert row["power_source"] == "energy_counter"
    assert row["power_w"] == pytest.approx(300, rel=0.04)
    assert row["energy_j"] == pytest.approx(row["power_w"] * CALL_MS / 1e3)
    assert row["idle_power_w"] == pytest.approx(70, rel=0.2)
    assert (row["utilization"], row["observed_clock_mhz"], row["temperature_c"]) == pytest.approx(
        (0.98, 1980, 55)
    )
    assert (row["clock_reasons"], row["disturbance"], row["missing"]) == ("none", None, None)


@pytest.mark.parametrize("share", [0.57, 1.4])
def test_a_counter_that_disagrees_with_the_samples_gives_way_and_is_named(driver, share):
    row = measured(driver, TimingSettings(power_warm_up_s=0.1), watts=300, counter_share=share)
    assert (row["power_w"], row["power_source"]) == (300, "instant")
    assert "its counter gave" in row["missing"]


def test_without_a_counter_instant_power_is_used(driver, hasty):
    driver.set(TotalEnergyConsumption=3)
    row = measured(driver, hasty, watts=300)
    assert (row["power_w"], row["power_source"], row["missing"]) == (300, "instant", "energy: not supported")


def test_a_sensor_that_averages_over_a_second_is_given_time(driver, hasty):
    driver.set(TotalEnergyConsumption=3, Instant=3)
    assert measured(driver, hasty, watts=300)["power_w"] < 280
    driver.set(watts=70)
    row = measured(driver, replace(hasty, power_warm_up_s=TimingSettings().power_warm_up_s), watts=300)
    assert row["power_source"] == "power_usage"
    assert row["power_w"] == pytest.approx(300, rel=0.01)


@pytest.mark.parametrize(
    ("code", "cause"), [(3, "not supported"), (4, "no permission"), (999, "NVML error 999")]
)
def test_a_missing_reading_is_null_with_its_cause(driver, timing_only, code, cause):
    driver.set(all=code, Handle=0)
    row = measured(driver, timing_only)
    assert row["runtime_ms"] == CALL_MS
    nulls = ("power_w", "energy_j", "idle_power_w", "utilization", "clock_reasons", "other_processes")
    assert [row.get(name) for name in nulls] == [None] * len(nulls)
    assert f"power: {cause}" in row["missing"]


@pytest.mark.parametrize("watts", [0, 5000])
def test_an_impossible_power_is_not_recorded(driver, timing_only, watts):
    driver.set(watts=watts)
    row = measured(driver, timing_only)
    assert "power_w" not in row
    assert "power: the sensor reads" in row["missing"]


@pytest.mark.parametrize("driver", ["NEW_DRIVER", "OLD_DRIVER"], indirect=True)
@pytest.mark.parametrize(
    ("bits", "reasons", "disturbance"),
    [
        (0x4, "power_cap", None),
        (0x8, "hardware_slowdown", "throttled"),
        (0x24, "power_cap,software_thermal", "throttled"),
        (0x40, "hardware_thermal", "throttled"),
        (0x80, "power_brake", "throttled"),
    ],
)
def test_heat_disturbs_a_row_and_the_power_cap_does_not(driver, timing_only, bits, reasons, disturbance):
    row = measured(driver, timing_only, power=False, reasons=bits, mhz=1100)
    assert (row["clock_reasons"], row["disturbance"], row["sm_clock_mhz"]) == (reasons, disturbance, None)


@pytest.mark.parametrize(("bits", "mhz", "locked"), [(0, 1000, 1000), (2, 1500, 1500), (2, 1980, None)])
def test_a_clock_that_an_operator_lowered_is_recorded_as_locked(driver, timing_only, bits, mhz, locked):
    assert measured(driver, timing_only, power=False, reasons=bits, mhz=mhz)["sm_clock_mhz"] == locked


@pytest.mark.parametrize(
    ("before", "with_context", "during", "others"),
    [(0, 1, 1, 0), (0, 0, 0, 0), (0, 1, 2, 1), (0, 0, 1, 1), (1, 2, 2, 1), (1, 1, 1, 1), (0, 2, 2, 1)],
)
def test_other_processes_are_told_from_ours(driver, timing_only, before, with_context, during, others):
    driver.set(processes=before)
    row = measured(driver, timing_only, power=False, context={"processes": with_context}, processes=during)
    assert (row["other_processes"], row["disturbance"]) == (others, "other_process" if others else None)


def test_a_mig_slice_has_time_and_no_power(driver, timing_only):
    driver.set(mig=1)
    row = measured(driver, timing_only, gpu="h100-sxm-mig-1g.10gb")
    assert (row["runtime_ms"], row.get("power_w"), row["idle_power_w"]) == (CALL_MS, None, None)
    assert "MIG" in row["missing"]


def test_a_lost_gpu_ends_the_case(driver, timing_only):
    with pytest.raises(GpuLost):
        measured(driver, timing_only, all=15)


def test_a_gpu_is_found_by_its_uuid_or_not_at_all(driver):
    driver.set(gpus=2, used_mib=100)
    assert Sensors.of("feed-1").uuid() == Sensors.of("GPU-feed-1").uuid() == "GPU-feed-1"
    assert Sensors.of("feed-1").used_memory_bytes() == 100 * 2**20
    with pytest.raises(NoGpu, match="no GPU with the UUID feed-2"):
        Sensors.of("feed-2")
