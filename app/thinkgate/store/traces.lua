-- Every operation on traces in Redis. ARGV[1] names the operation, and the rest are its arguments.
-- `ages`, `by_owner` and `by_name` are sorted by text, and a trace's key sorts by its time.
local documents, summaries, labels, by_owner, by_name, deleted_replies = unpack(KEYS, OWN_KEYS)

-- Calls `change` with each sorted set that lists the trace, and its entry there.
local function each_entry(key, change)
  local owner, request_id, reply_id = unpack(cjson.decode(call('HGET', labels, key)))
  change(ages, key)
  change(by_owner, owner .. '\0' .. key)
  for _, name in ipairs({key, request_id, reply_id}) do
    if name ~= '' then change(by_name, name .. '\0' .. owner .. '\0' .. key) end
  end
end

local function key_in(entry)
  return string.match(entry, '[%w_]+$')
end

local function owner_of(key)
  return cjson.decode(call('HGET', labels, key))[1]
end

local function size_of(key)
  return call('HSTRLEN', documents, key) + call('HSTRLEN', summaries, key)
end

local records = {}

function records.count(key)
  if call('HEXISTS', labels, key) == 1 then charge(owner_of(key), key, size_of(key)) end
end

function records.has_uncounted()
  return call('SCARD', counted) < call('ZCARD', ages)
end

function records.expired(since)
  return call('ZRANGEBYLEX', ages, '-', '(' .. since, 'LIMIT', 0, SWEEP_BATCH)
end

function records.oldest_of(owner)
  local entry = first_entry_of(owner, by_owner)
  return entry and key_in(entry)
end

function records.remove(key)
  call('ZREM', ages, key)
  if call('HEXISTS', labels, key) == 0 then return end
  each_entry(key, function(set, entry) call('ZREM', set, entry) end)
  call('DECRBY', size, size_of(key))
  refund(owner_of(key), key, size_of(key))
  for _, hash in ipairs({documents, summaries, labels}) do call('HDEL', hash, key) end
end

local operations = {}

function operations.save(key, owner, request_id, reply_id, summary, document)
  if call('ZSCORE', deleted_replies, reply_id) then return end
  if call('HSETNX', documents, key, document) == 0 then return end
  call('HSET', summaries, key, summary)
  call('HSET', labels, key, cjson.encode({owner, request_id, reply_id}))
  call('INCRBY', size, #document + #summary)
  each_entry(key, function(set, entry) call('ZADD', set, 0, entry) end)
  records.count(key)
end

function operations.keys(name, owner)
  local start = owner and name .. '\0' .. owner or name
  local found = call('ZREVRANGEBYLEX', by_name, '(' .. start .. '\1', '[' .. start .. '\0', 'LIMIT', 0, 100)
  for at, entry in ipairs(found) do found[at] = key_in(entry) end
  return found
end

function operations.document(key)
  return call('HGET', documents, key)
end

function operations.summaries(owner, since, before, limit)
  local start = owner .. '\0'
  local found = call('ZREVRANGEBYLEX', by_owner, '(' .. start .. before, '[' .. start .. since, 'LIMIT', 0, limit)
  for at, entry in ipairs(found) do found[at] = {key_in(entry), call('HGET', summaries, key_in(entry))} end
  return found
end

-- A full Redis lets a script add something only if its first write was a removal.
function operations.delete(reply_id, now, marks_since)
  call('ZREMRANGEBYSCORE', deleted_replies, '-inf', '(' .. marks_since)
  call('ZADD', deleted_replies, now, reply_id)
  for _, entry in ipairs(call('ZRANGEBYLEX', by_name, '[' .. reply_id .. '\0', '(' .. reply_id .. '\1')) do
    local key = key_in(entry)
    local _, _, own_reply_id = unpack(cjson.decode(call('HGET', labels, key)))
    if own_reply_id == reply_id then records.remove(key) end -- and not a request that was given the same id
  end
end

function operations.sweep(since, max_bytes)
  return sweep(records, since, max_bytes)
end

return operations[ARGV[1]](unpack(ARGV, 2))
