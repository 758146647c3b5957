import pytest

from rigfit.hardware import describe, visible_gpus


def seen(hardware, **env):
    return [int(gpu.pool[3:]) for gpu in visible_gpus(describe(hardware), env)]


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("5,4,3,2,1,0", [5, 4, 3, 2, 1, 0]),
        ("0, 2,", [0, 2]),
        ("0,2,-1,1", [0, 2]),
        ("1,6,2", [1]),
        ("", []),
        ("all", []),
        ("1,1", []),
        ("GPU-8932f937,GPU-5e2b", [0, 1]),
    ],
)
def test_cuda_takes_the_list_in_order_up_to_its_first_invalid_entry(listing, expected):
    assert seen("6x RTX 3090", CUDA_VISIBLE_DEVICES=listing) == expected


def test_cuda_puts_the_fastest_first_unless_asked_for_pci_order():
    mixed = "RTX 3060 + 2x RTX 3090"
    assert seen(mixed) == [1, 2, 0]
    assert seen(mixed, CUDA_VISIBLE_DEVICES="0") == [1]
    assert seen(mixed, CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == [0]


def test_a_uuid_may_be_cut_short_while_it_stays_unique():
    cards = {"gpus": [{"name": "3090", "uuid": "GPU-ab12"}, {"name": "3090", "uuid": "GPU-ab34"}]}
    assert seen(cards, CUDA_VISIBLE_DEVICES="GPU-ab3,GPU-ab12") == [1, 0]
    assert seen(cards, CUDA_VISIBLE_DEVICES="GPU-ab") == []


def test_hip_counts_within_what_rocr_lets_through_and_falls_back_to_cudas_variable():
    assert seen("4x MI50", ROCR_VISIBLE_DEVICES="3,1", HIP_VISIBLE_DEVICES="1") == [1]
    assert seen("4x MI50", CUDA_VISIBLE_DEVICES="2") == [2]
    assert seen("4x MI50", CUDA_VISIBLE_DEVICES="2", HIP_VISIBLE_DEVICES="0") == [0]


def test_each_vendor_counts_its_own_cards():
    assert seen("7900 XTX + 2x RTX 3090", CUDA_VISIBLE_DEVICES="1", HIP_VISIBLE_DEVICES="0") == [2, 0]
    assert seen("2x 24GB GPU", CUDA_VISIBLE_DEVICES="1") == [1]
    assert seen("M4 16GB", CUDA_VISIBLE_DEVICES="") == [0]


def test_level_zero_filters_without_reordering():
    assert seen("3x Arc B580", ZE_AFFINITY_MASK="2,1.0") == [1, 2]
    assert seen("3x Arc B580", ONEAPI_DEVICE_SELECTOR="level_zero:0;level_zero:2") == [0, 2]
