-- Keeps Redis within its retention and its size, for every kind of record alike. It is put in front of each script.
--
-- When there is too much, the owner who holds most loses its oldest record, so no owner can push out a smaller one.
--
--   size      the bytes that are stored
--   ages      a sorted set of all records, the oldest first
--   holdings  a sorted set: each owner's share of those bytes
--   counted   a set: all that those shares include
--   scan      how far a scan of `ages` has got. It finds what was stored without being counted, a little at a time.
local call = redis.call
local size, ages, holdings, counted, scan = unpack(KEYS)
local OWN_KEYS = 6 -- where the script's own keys begin
local SWEEP_BATCH = 100
local DONE = 0
local HAS_MORE = 1

-- Adds something to its owner's share, unless it is counted already. Says whether it did.
local function charge(owner, name, bytes)
  if call('SADD', counted, name) == 0 then
    return false
  end
  call('ZINCRBY', holdings, bytes, owner)
  return true
end

local function refund(owner, name, bytes)
  if call('SREM', counted, name) == 1 then
    call('ZINCRBY', holdings, 0 - bytes, owner)
  end
end

-- The first entry that begins with a name and a NUL, in a set that is sorted by text.
local function first_entry_of(name, set)
  return call('ZRANGEBYLEX', set, '[' .. name .. '\0', '(' .. name .. '\1', 'LIMIT', 0, 1)[1]
end

local function is_too_large(max_bytes)
  return tonumber(call('GET', size) or 0) > tonumber(max_bytes)
end

-- `records` has the script's own functions. The result is whether more may be left, and whose records were evicted.
local function sweep(records, since, max_bytes)
  local expired = records.expired(since)
  for _, id in ipairs(expired) do
    records.remove(id)
  end
  if #expired == SWEEP_BATCH then
    return {HAS_MORE, {}}
  end

  if records.has_uncounted() then
    local cursor, found = unpack(call('ZSCAN', ages, call('GET', scan) or 0, 'COUNT', SWEEP_BATCH))
    call('DEL', scan) -- A full Redis refuses a script whose first write is not a removal.
    for at = 1, #found, 2 do -- Records and their scores alternate.
      records.count(found[at])
    end
    if cursor ~= '0' then
      call('SET', scan, cursor)
      return {HAS_MORE, {}}
    end
  end

  local newest = call('ZRANGE', ages, -1, -1)[1]
  local evicted_from = {}
  for _ = 1, SWEEP_BATCH do
    local largest = call('ZRANGE', holdings, -1, -1)[1]
    if not (largest and is_too_large(max_bytes)) then
      return {DONE, evicted_from}
    end
    local oldest = records.oldest_of(largest)
    if not oldest then
      call('ZREM', holdings, largest)
    elseif oldest == newest then
      return {DONE, evicted_from}
    else
      records.remove(oldest)
      table.insert(evicted_from, largest)
    end
  end
  return {HAS_MORE, evicted_from}
end
